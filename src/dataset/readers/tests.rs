//! The files of `tests/fixtures/make_data_fixtures.py`, intact and damaged.

use crate::dataset::{Dataset, LoadOptions, Preprocessing, Source};
use crate::monitor::NullMonitor;
use anyhow::Result;
use std::path::{Path, PathBuf};

const LABELS: [usize; 12] = [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 1, 2];

fn get_fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/forms").join(name)
}

fn load(path: PathBuf, labels: Option<&Path>) -> Result<Dataset> {
    Source::Path(path).load(&LoadOptions { labels, ..LoadOptions::new(Preprocessing::new(32)) }, &NullMonitor)
}

/// The value at `offset` of the twelve planar images.
fn create_pixel(offset: usize) -> u8 {
    let (index, channel, y, x) = (offset / 3072, offset / 1024 % 3, offset / 32 % 32, offset % 32);
    (index * 29 + channel * 83 + x / 8 * (7 + index) + y / 4 * 23) as u8
}

#[test]
fn every_form_gives_the_same_pixels_labels_and_class_order() {
    let expected_pixels = Vec::from_iter((0..12 * 3072).map(create_pixel));
    let forms = "keras.npz unit-floats.npz big-endian.npz rows.npz fortran.npz python2-cifar10.tar.gz \
        python2-cifar100.tar.gz python3-cifar10.zip hugging-face pyarrow kaggle.zip classes.tar.gz";
    for form in forms.split_whitespace() {
        let dataset = load(get_fixture(form), None).unwrap_or_else(|error| panic!("{form}: {error:#}"));
        assert!(dataset.images.pixels == expected_pixels, "{form}");
        assert_eq!((&dataset.labels[..], dataset.validation, dataset.test), (&LABELS[..], 9..9, 9..12), "{form}");
        assert_eq!(dataset.classes, ["ant", "bee", "cat"], "{form}");
    }
    let dataset = load(get_fixture("images.npy"), Some(&get_fixture("labels.npy"))).unwrap();
    assert!(dataset.images.pixels == expected_pixels[9 * 3072..] && dataset.labels == LABELS[9..]);
}

#[test]
fn damaged_files_are_named_and_checksummed_ones_never_misread() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let labels_path = get_fixture("labels.npy");
    for (form, has_checksums) in [
        ("rows.npz", true),
        ("python2-cifar10.tar.gz", true),
        ("kaggle.zip", false),
        ("data_batch_5", false),
        ("images.npy", false),
        ("hugging-face/data/test-0.parquet", false),
        ("pyarrow/train/0000.parquet", false),
    ] {
        let intact_bytes = std::fs::read(get_fixture(form)).unwrap();
        let path = directory.path().join(get_fixture(form).file_name().unwrap());
        let load_bytes = |bytes: &[u8]| {
            std::fs::write(&path, bytes).unwrap();
            load(path.clone(), (form == "images.npy").then_some(&labels_path)).map_err(|error| format!("{error:#}"))
        };
        let names_file = |message: String| assert!(message.contains(path.to_str().unwrap()), "{form}: {message}");
        let intact = load_bytes(&intact_bytes).unwrap();
        for _ in 0..150 {
            names_file(load_bytes(&intact_bytes[..rng.usize(..intact_bytes.len())]).err().expect(form));
            // Headers and indices are at the two ends.
            let (mut bytes, distance) = (intact_bytes.clone(), rng.usize(..128));
            let offset = [distance, bytes.len() - 1 - distance, rng.usize(..bytes.len())][rng.usize(..3)];
            bytes[offset] ^= rng.u8(1..);
            match load_bytes(&bytes) {
                Err(message) => names_file(message),
                // A damaged name in a zip archive's index hides one member, and is reported as a missing split.
                Ok(dataset) if has_checksums => assert!(
                    intact.images.pixels.starts_with(&dataset.images.pixels)
                        && intact.labels.starts_with(&dataset.labels)
                        || dataset.train_indices().is_empty(),
                    "{form} at {offset}"
                ),
                Ok(dataset) => assert_eq!(dataset.images.count(), dataset.labels.len()),
            }
        }
    }
}

#[test]
fn randomly_saved_tables_give_the_same_labels() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    let path = directory.path().join("table.csv");
    for _ in 0..300 {
        let (delimiter, newline) = ([",", ";", "\t"][rng.usize(..3)], ["\n", "\r\n", "\r"][rng.usize(..3)]);
        let (has_header, is_swapped, quote) = (rng.bool(), rng.bool(), ["", "\""][rng.usize(..2)]);
        let labels = Vec::from_iter((0..8).map(|_| ["red fox", "émeu", "cat"][rng.usize(..3)]));
        let format_row = |id: &str, label: &str| {
            let cells = if is_swapped { [label, id] } else { [id, label] };
            cells.map(|cell| format!("{quote}{cell}{quote}")).join(delimiter)
        };
        let mut rows = Vec::from_iter(labels.iter().enumerate().map(|(index, label)| {
            format_row(&[format!("{index}"), format!(" {index}.0 "), format!("00{index}")][rng.usize(..3)], label)
        }));
        rng.shuffle(&mut rows);
        rows.insert(rng.usize(..8), ["", delimiter][rng.usize(..2)].into());
        if has_header {
            rows.splice(..0, ["Labels".into(), format_row("Index", "Class Name")].into_iter().skip(rng.usize(..2)));
        }
        let text = rows.join(newline);
        let utf_16 = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect();
        std::fs::write(&path, &[format!("\u{feff}{text}").into_bytes(), utf_16, text.clone().into()][rng.usize(..3)])
            .unwrap();
        let actual =
            super::indexed_labels::read_indexed_labels(&path, 8).unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(Vec::from_iter(actual.iter().map(|label| label.as_deref().unwrap())), labels, "{text}");
    }
}
