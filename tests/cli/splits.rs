//! Held-out images stay held out.

use crate::drawings::*;
use crate::support::*;
use image::imageops::{self, FilterType};
use std::collections::BTreeSet;
use std::fs;

fn add_images(directory: &TestDirectory, subdirectory: &str, image_count: u64) {
    for index in 0..image_count {
        directory.save_image(
            &format!("{subdirectory}/{}/0-new-{index}.png", ["a", "b"][index as usize % 2]),
            generate_image(index as usize % 2, index),
        );
    }
}

#[test]
fn an_image_keeps_its_split_when_others_are_added_or_removed() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["a", "b"], 100);
    directory.train_briefly("--data set --run first");
    let before = directory.list_splits("first");
    add_images(&directory, "set", 40);
    (0..20).for_each(|index| fs::remove_file(directory.path(&format!("set/b/{index}.png"))).unwrap());
    directory.train_briefly("--data set --run second");
    for (before, after) in before.iter().zip(directory.list_splits("second")) {
        let remaining: BTreeSet<_> =
            before.iter().filter(|file| directory.path(&format!("set/{file}")).exists()).collect();
        assert!(remaining.len() > 5);
        assert_eq!(remaining, after.iter().filter(|file| !file.contains("new")).collect());
    }
    assert_eq!(directory.list_scored_files("--run first"), directory.list_scored_files("--run second"));
}

#[test]
fn no_image_that_an_ancestor_trained_on_is_held_out() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["a", "b"], 100);
    directory.create_class_directories("unrelated", &["c", "d"], 20);
    directory.train_briefly("--data set --run first");
    let [trained, ..] = directory.list_splits("first");
    add_images(&directory, "set", 3);
    directory.train_briefly("--data unrelated --init first --run second");
    fs::rename(directory.path("second/model.safetensors"), directory.path("lone.safetensors")).unwrap();
    let summary = directory.train_briefly("--data set --init lone.safetensors --set data.split_seed=7 --run third");
    let [_, validation, test] = directory.list_splits("third");
    assert!(test.len() > 15 && summary["test_images"] == test.len() && summary["val_images"] == validation.len());
    assert!(trained.is_disjoint(&validation) && trained.is_disjoint(&test));
}

#[test]
fn eval_never_calls_training_images_the_test_split() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set/train", &["a", "b"], 60);
    directory.create_class_directories("set/test", &["a", "b"], 10);
    directory.train_briefly("--data set --run run");
    let [trained, validation, _] = directory.list_splits("run");
    assert_eq!(directory.list_scored_files("--run run --data set/train"), validation);

    // The same pixels, under other names and in another file format.
    for file in &trained {
        directory.save_image(
            &format!("copies/{file}.bmp"),
            image::open(directory.path(&format!("set/train/{file}"))).unwrap(),
        );
    }
    let scores = directory
        .run_successfully("eval --run run/model.safetensors --data copies --json")
        .assert_stderr_contains(&["training images"])
        .parse_json();
    assert!(scores["split"] == "train" && scores["images"] == trained.len());
    directory
        .run("eval --run run --data copies --split test")
        .assert_exit_code(2)
        .assert_stderr_contains(&["not trained on"]);
}

#[test]
fn resized_and_reencoded_copies_share_a_split() {
    let directory = TestDirectory::new();
    for index in 0..120 {
        let (stem, photo) = (format!("set/{}/{index}", index % 2), draw_photo(index, 64));
        directory.save_image(&format!("{stem}.jpg"), photo.clone());
        directory.save_image(&format!("{stem}.small.jpg"), imageops::resize(&photo, 40, 40, FilterType::Lanczos3));
        directory.save_image(&format!("{stem}.large.png"), imageops::resize(&photo, 80, 80, FilterType::Triangle));
        directory.save_image(&format!("{stem}.png"), photo);
    }
    let summary = directory.train_briefly("--data set --run run");
    let splits = directory.list_splits("run");
    let count_originals =
        |files: &BTreeSet<String>| BTreeSet::from_iter(files.iter().map(|file| file.split('.').next())).len();
    assert!(splits.iter().all(|files| files.len() == 4 * count_originals(files)));
    assert_eq!(splits.iter().map(count_originals).sum::<usize>(), 120);
    // Copies are no further evidence. Near 50%, the interval for n images is about 2 / sqrt(n + 4) wide.
    let [low, high] = [0, 1].map(|index| get_number(&summary["accuracy_tta_interval"][index]));
    assert!(high - low > 2.0 / (splits[2].len() as f64).sqrt(), "{summary}");
}

#[test]
fn copies_of_training_images_are_recognised_without_their_originals() {
    let directory = TestDirectory::new();
    for index in 0..120 {
        let (stem, photo) = (format!("{}/{index}", index % 2), draw_photo(index, 64));
        directory
            .save_image(&format!("converted/{stem}.png.jpg"), imageops::resize(&photo, 48, 48, FilterType::Lanczos3));
        directory.save_image(&format!("originals/{stem}.png"), photo);
    }
    directory.create_class_directories("unrelated", &["0", "1"], 20);
    directory.train_briefly("--data originals --run first");
    let [_, validation, test] = directory.list_splits("first");
    let unseen = BTreeSet::from_iter(validation.union(&test).map(|file| format!("{file}.jpg")));
    fs::remove_dir_all(directory.path("originals")).unwrap();
    directory.train_briefly("--data unrelated --init first/model.safetensors --run second");
    assert_eq!(directory.list_scored_files("--run second --data converted"), unseen);
    directory.train_briefly("--data converted --init second --run third");
    assert!(directory.list_scored_files("--run third").is_subset(&unseen));
}

#[test]
fn a_copy_of_a_provided_test_image_is_dropped_but_similar_drawings_are_kept() {
    let directory = TestDirectory::new();
    for index in 0..600 {
        let split = if index < 500 { "train" } else { "test" };
        let drawing = draw_shape(index, |x, y| {
            (0.85..1.0).contains(&if index % 2 == 0 { x.hypot(y) } else { x.abs().max(y.abs()) })
        });
        if index == 599 {
            directory.save_image("set/train/1/copy.jpg", imageops::resize(&drawing, 48, 48, FilterType::Triangle));
        }
        directory.save_image(&format!("set/{split}/{}/{index}.png", index % 2), drawing);
    }
    let output = directory.run(&format!("train --data set {TINY} --epochs 1 --json --set data.validation=0"));
    let summary =
        output.assert_stderr_contains(&["copy.jpg is a resized or re-encoded copy of", "599.png"]).parse_json();
    // By chance, about one pair of drawings agrees to half a pixel in all four parameters.
    assert!((496.0..=500.0).contains(&get_number(&summary["train_images"])), "{summary}");
}

#[test]
fn photographs_of_one_scene_do_not_collapse_into_one_group() {
    let directory = TestDirectory::new();
    let mut random = fastrand::Rng::with_seed(0);
    for index in 0..200 {
        let mut photo = draw_photo(0, 32);
        photo.iter_mut().for_each(|value| *value = value.saturating_add(random.u8(..12)));
        directory.save_image(&format!("set/{}/{index}.png", index % 2), photo);
    }
    // 30 are expected, with a standard deviation of 5.
    assert!((15.0..45.0).contains(&get_number(&directory.train_briefly("--data set")["test_images"])));
}

#[test]
fn thumbnail_directories_are_skipped() {
    let directory = TestDirectory::with_model();
    directory.create_class_directories("set", &["a", "b"], 10);
    directory.save_image("set/a/@eaDir/0.png/SYNOPHOTO_THUMB_M.jpg", generate_image(0, 1));
    directory.save_image("set/@eaDir/a/SYNOPHOTO_THUMB_M.jpg", generate_image(0, 2));
    directory.run_successfully("download --data set").assert_stderr_contains(&["class: a 10, b 10."]);
    assert_eq!(directory.run_successfully("predict set --format jsonl").parse_json_lines().len(), 20);
}

#[test]
fn the_seed_decides_which_small_classes_are_tested() {
    let directory = TestDirectory::new();
    (0..400).for_each(|index| {
        directory.save_image(&format!("set/{:02}/{index}.png", index / 4), generate_image(index / 4, index as u64))
    });
    let [first, second] = [0, 1].map(|seed| {
        directory
            .train_briefly(&format!("--data set --set data.split_seed={seed} --set data.fraction=0.5 --run {seed}"));
        directory
            .list_splits(&seed.to_string())
            .map(|files| BTreeSet::from_iter(files.iter().map(|file| file[..2].to_owned())))
    });
    assert_ne!(first[2], second[2]);
    assert!(first.iter().chain(&second).all(|classes| classes.last().unwrap().as_str() > "80"));
}

#[test]
fn train_and_val_directories_alone_are_scored_as_validation() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set/train", &["a", "b"], 40);
    directory.create_class_directories("set/val", &["a", "b"], 10);
    directory
        .run_successfully(&format!("train --data set {TINY} --epochs 10 --run run"))
        .assert_stderr_contains(&["80 images for training"])
        .assert_stdout_contains(&["100.0% of 20 validation images", "95% interval 83.9% to 100.0%"]);
    let summary = directory.run_successfully("train --resume --run run --json").parse_json();
    assert!(summary["scored_split"] == "val" && summary["test_images"] == 0);
    directory.run_successfully("eval --run run").assert_stdout_contains(&["validation split: 20 images"]);
    assert!(directory.read_text("run/report.html").contains("of 20 validation images"));
}
