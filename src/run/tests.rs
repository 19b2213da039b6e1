//! Stored files: released ones decode without loss, and corrupt ones are rejected.

use super::*;
use crate::graph::Activation;
use crate::models::{AIRBENCH, Architecture};
use crate::random::{Random, RandomStream};
use safetensors::SafeTensors;

const MODEL: &[u8] = include_bytes!("../../tests/fixtures/format-1/model.safetensors");
const CHECKPOINT: &[u8] = include_bytes!("../../tests/fixtures/format-1/checkpoint.safetensors");

#[test]
fn format_1_is_read_without_loss() {
    let (model, checkpoint) = (ModelFile::decode(MODEL).unwrap(), Checkpoint::decode(CHECKPOINT).unwrap());
    for (stored, rewritten) in [(MODEL, model.encode().unwrap()), (CHECKPOINT, checkpoint.encode().unwrap())] {
        let [stored, rewritten] = [stored, &rewritten].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
        assert!(stored.iter().all(|(name, tensor)| rewritten.tensor(name).unwrap() == tensor));
    }
    assert_eq!(ModelFile::decode(&model.encode().unwrap()).unwrap(), model);
    let settings: crate::config::Config = toml::from_str(&checkpoint.settings).unwrap();
    assert!(checkpoint.settings.contains("revisions = []") && settings.data.source == "shapes");
    assert_eq!(checkpoint.loss_scale, None);
    assert_eq!(model.card.calibration.unwrap().tta_threshold, 1.0);
}

#[test]
fn a_format_1_header_describes_airbench() {
    let header = r#"{"widths": [64, 256, 256], "depth": 2, "residual": false, "activation": "relu"}"#;
    let mut card = serde_json::from_str(&format!(r#"{{"architecture": {header}, "size": 32, "data": {{}}}}"#)).unwrap();
    migrate::upgrade_model_header(1, &mut card).unwrap();
    let architecture: Architecture = serde_json::from_value(card["architecture"].take()).unwrap();
    let expected = Architecture {
        name: AIRBENCH.into(),
        widths: vec![64, 256, 256],
        depth: 2,
        residual: false,
        activation: Activation::Relu,
        imagenet_stem: false,
        layers: Vec::new(),
    };
    assert_eq!((architecture.compute_min_size(), architecture), (9, expected));
}

#[test]
fn a_checkpoint_keeps_its_loss_scale() {
    let loss_scale = Some(LossScaleState { scale: 1024.0, finite_step_count: 7 });
    let checkpoint = Checkpoint { loss_scale, ..Checkpoint::decode(CHECKPOINT).unwrap() };
    assert_eq!(Checkpoint::decode(&checkpoint.encode().unwrap()).unwrap(), checkpoint);
}

#[test]
fn any_truncation_or_bit_flip_is_rejected() {
    let mut random = Random::new(RandomStream::Probe, &[3]);
    type IsDecodable = fn(&[u8]) -> bool;
    let readers: [(_, IsDecodable); 2] =
        [(MODEL, |bytes| ModelFile::decode(bytes).is_ok()), (CHECKPOINT, |bytes| Checkpoint::decode(bytes).is_ok())];
    for (intact, is_decodable) in readers {
        for iteration in 0..200 {
            // Even iterations corrupt the header.
            let offset = random.sample_index(if iteration % 2 == 0 { 3000 } else { intact.len() });
            let mut flipped = intact.to_vec();
            flipped[offset] ^= 1 << random.sample_index(8);
            assert!(!is_decodable(&flipped) && !is_decodable(&intact[..offset]), "byte {offset}");
        }
    }
}

#[test]
fn a_header_that_disagrees_with_its_tensors_is_rejected_despite_a_valid_checksum() {
    let mut random = Random::new(RandomStream::Probe, &[4]);
    let model = ModelFile::decode(MODEL).unwrap();
    for _ in 0..100 {
        let (mut invalid, huge) = (model.clone(), 2000 + (random.next_u64() >> random.sample_index(50) >> 1) as usize);
        let number = if random.sample_bool() { 0 } else { huge };
        match random.sample_index(5) {
            0 => invalid.card.architecture.widths[random.sample_index(3)] = number,
            1 => invalid.card.architecture.depth = number,
            2 => invalid.card.size = number,
            3 => invalid.card.classes.truncate(random.sample_index(5)),
            _ => invalid.card.normalisation.std[random.sample_index(3)] = 0.0,
        }
        assert!(ModelFile::decode(&invalid.encode().unwrap()).is_err(), "{:?}", invalid.card);
    }
}
