//! Identifies images by content, so that a model can record which ones it was trained on.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use sha2::{Digest, Sha256};
use std::fmt::Write;
use std::sync::Arc;

const HEX_DIGITS_PER_ID: usize = 16;

/// The first 64 bits of the SHA-256 of an image's file or pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageId(pub(super) u64);

impl ImageId {
    pub fn from_content(bytes: &[u8]) -> Self {
        Self(u64::from_be_bytes(*Sha256::digest(bytes).first_chunk().expect("a SHA-256 digest has 32 bytes")))
    }
}

/// A sorted set that is cheap to clone. It is stored as one string, of 16 hexadecimal digits an ID.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImageIdSet(Arc<[ImageId]>);

impl ImageIdSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, id: ImageId) -> bool {
        self.0.binary_search(&id).is_ok()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.0.iter().chain(other.0.iter()).copied().collect()
    }
}

impl FromIterator<ImageId> for ImageIdSet {
    fn from_iter<I: IntoIterator<Item = ImageId>>(ids: I) -> Self {
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable();
        ids.dedup();
        Self(ids.into())
    }
}

impl Serialize for ImageIdSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut text = String::with_capacity(HEX_DIGITS_PER_ID * self.0.len());
        self.0.iter().try_for_each(|id| write!(text, "{:016x}", id.0)).map_err(serde::ser::Error::custom)?;
        serializer.serialize_str(&text)
    }
}

impl<'de> Deserialize<'de> for ImageIdSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let parse_id = |offset| u64::from_str_radix(text.get(offset..offset + HEX_DIGITS_PER_ID)?, 16).ok();
        let ids = (0..text.len()).step_by(HEX_DIGITS_PER_ID).map(|offset| parse_id(offset).map(ImageId));
        ids.collect::<Option<_>>().ok_or_else(|| D::Error::custom("an image ID is not 16 hexadecimal digits"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{Random, RandomStream};

    #[test]
    fn random_sets_round_trip_and_malformed_text_is_rejected() {
        let mut random = Random::new(RandomStream::Probe, &[5]);
        for id_count in 0..50 {
            let set: ImageIdSet =
                (0..id_count).map(|_| ImageId(random.next_u64() >> random.sample_index(64))).collect();
            let json = serde_json::to_string(&set).unwrap();
            assert_eq!(serde_json::from_str::<ImageIdSet>(&json).unwrap(), set);
            let mut malformed = json.clone();
            malformed.insert(1 + random.sample_index(json.len() - 1), ['0', 'é', 'x'][random.sample_index(3)]);
            assert!(serde_json::from_str::<ImageIdSet>(&malformed).is_err(), "{malformed}");
        }
    }
}
