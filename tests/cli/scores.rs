//! Metrics and diagnoses are correct for imbalanced, missing and mirrored classes, and across runs.

use crate::drawings::*;
use crate::support::*;
use serde_json::{Value, json};

#[test]
fn a_perfect_model_on_imbalanced_classes_succeeds_and_reports_balanced_accuracy() {
    for [majority_count, minority_count] in [[485, 15], [195, 5]] {
        let directory = TestDirectory::new();
        for index in 0..majority_count + minority_count {
            let label = 13 * usize::from(index >= majority_count);
            directory.save_image(&format!("set/{label}/{index}.png"), generate_image(label, index));
        }
        directory
            .run_successfully(&format!("train --data set {TINY} --epochs 8"))
            .assert_stdout_contains(&["names 100.0%"]);
        assert_eq!(directory.run_successfully("eval --json").parse_json()["balanced_accuracy"], 1.0);
        directory.run_successfully("eval --split train").assert_stdout_contains(&["balanced accuracy"]);
    }
}

#[test]
fn a_class_without_test_images_has_no_score_and_the_others_are_balanced() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set/train", &["a", "b", "c"], 40);
    directory.create_class_directories("set/test", &["a"], 9);
    directory.save_image("set/test/b/right.png", generate_image(1, 1));
    directory.save_image("set/test/b/looks-like-c.png", generate_image(2, 2));
    directory
        .run_successfully(&format!("train --data set {TINY} --epochs 15"))
        .assert_stderr_contains(&["no test images"])
        .assert_stdout_contains(&["90.9%", "(mean recall) is 75.0%"]);
    let scores = directory
        .run_successfully("eval --json")
        .assert_stderr_contains(&["no test images, so no recall or F1: c."])
        .parse_json();
    assert!(scores["per_class"][2]["f1"].is_null() && scores["balanced_accuracy"] == 0.75, "{scores}");
}

#[test]
fn harmful_flipping_is_named_and_its_remedy_is_inherited() {
    let directory = TestDirectory::new();
    for index in 0..240 {
        let (class, direction) = [("left", 1.0), ("right", -1.0)][index as usize % 2];
        let arrow = draw_shape(index, |x, y| direction * x < 1.0 && 2.0 * y.abs() < direction * x + 1.0);
        directory.save_image(&format!("arrows/{class}/{index}.png"), arrow);
        directory.save_image(&format!("noise/{class}/{index}.png"), draw_photo(index, 32));
    }
    directory
        .run(&format!("train --data arrows {TINY} --epochs 4"))
        .assert_stderr_contains(&["mirror images", "augment.mirror=off"]);
    assert!(directory.train_briefly("--data noise")["advice"].is_null());
    assert!(directory.train_briefly("--data arrows --set augment.mirror=off --run off")["advice"].is_null());
    for (run, option, expected) in [("inherited", "", "off"), ("overridden", "--set augment.mirror=random", "random")] {
        directory.train_briefly(&format!("--data arrows --init off --run {run} {option}"));
        assert!(directory.read_text(&format!("{run}/config.toml")).contains(&format!("mirror = \"{expected}\"")));
    }
}

fn edit_summary(directory: &TestDirectory, run: &str, changes: Value) {
    let path = format!("{run}/summary.json");
    let mut summary: Value = serde_json::from_str(&directory.read_text(&path)).unwrap();
    summary.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    directory.write(&path, summary.to_string());
}

#[test]
fn compare_relates_exactly_the_runs_with_the_same_validation_images() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["a", "b"], 100);
    directory.write("batches/data_batch_1.bin", generate_batch(200, 2, 1, 0));
    for source in ["set", "batches", "shapes"] {
        for (run, setting) in [("base", "seed=0"), ("size", "data.size=16"), ("split", "data.split_seed=1")] {
            directory.train_briefly(&format!(
                "--data {source} --set data.validation=20 --run {source}-{run} --set {setting}"
            ));
        }
        let resized = &directory
            .run_successfully(&format!("compare {source}-base {source}-size --format jsonl"))
            .parse_json_lines()[1];
        assert!(resized["compared_with"] == 1 && resized["settings"].as_object().unwrap().len() == 1, "{resized}");
        directory
            .run_successfully(&format!("compare {source}-base {source}-split"))
            .assert_stdout_contains(&["cannot be compared"]);
    }
}

#[test]
fn compare_ranks_on_validation_scales_noise_with_the_data_and_flags_failures() {
    let directory = TestDirectory::new();
    for (run, shift, val_accuracy, test_accuracy) in [("a", 0, 0.80, 0.9), ("b", 1, 0.85, 0.7)] {
        directory.train_briefly(&format!("--data shapes --set augment.shift={shift} --run {run}"));
        edit_summary(
            &directory,
            run,
            json!({ "val_accuracy_tta": val_accuracy, "accuracy_tta": test_accuracy, "failure": null }),
        );
    }
    // Two standard errors of the gap are 7.6 points on 200 images, and 2.4 on 2,000.
    for (image_count, is_within_noise) in [(200, true), (2000, false)] {
        ["a", "b"].iter().for_each(|run| edit_summary(&directory, run, json!({ "val_images": image_count })));
        let second = &directory.run_successfully("compare a b --format jsonl").parse_json_lines()[1];
        assert!(second["settings"]["augment.shift"] == 0 && second["within_noise"] == is_within_noise, "{second}");
        assert!((get_number(&second["behind_best"]) - 0.05).abs() < 1e-12);
    }
    edit_summary(&directory, "a", json!({ "failure": "constant predictions" }));
    directory
        .run_successfully("compare a b")
        .assert_stderr_contains(&["group 2 has failed runs"])
        .assert_stdout_contains(&["1 (1 failed)"]);
}

#[test]
fn compare_separates_runs_whose_input_file_was_rewritten() {
    let directory = TestDirectory::new();
    for seed in 0..2 {
        directory.write("indices.txt", (0..100).map(|index| format!("{}\n", 100 * seed + index)).collect::<String>());
        let options = format!("--data shapes --set data.validation=0 --seed {seed}");
        directory.train_briefly(&format!("{options} --set data.indices=indices.txt --run subsets/{seed}"));
        directory.write("init.safetensors", directory.read(&format!("subsets/{seed}/model.safetensors")));
        directory.train_briefly(&format!("{options} --init init.safetensors --run tuned/{seed}"));
    }
    for subdirectory in ["subsets", "tuned"] {
        assert_eq!(
            directory.run_successfully(&format!("compare {subdirectory} --format jsonl")).parse_json_lines().len(),
            2
        );
    }
}

#[test]
fn unverified_files_are_never_recorded_as_cifar100() {
    let directory = TestDirectory::new();
    let members = [
        ("train.bin", generate_batch(90, 3, 2, 0)),
        ("test.bin", generate_batch(9, 3, 2, 1)),
        ("fine_label_names.txt", "a\nb\nc".into()),
    ]
    .map(|(name, bytes)| (name.to_owned(), bytes));
    directory.write("data/cifar-100-binary.tar.gz", create_archive("cifar-100-binary", &members));
    let summary = directory.train_briefly("--data cifar100 --run run");
    assert!(summary["data"].as_str().unwrap().ends_with("cifar-100-binary.tar.gz"), "{summary}");
    for file in ["config.toml", "model.safetensors"] {
        assert!(!String::from_utf8_lossy(&directory.read(&format!("run/{file}"))).contains("cifar100"));
    }
    directory.run("download --data cifar100").assert_exit_code(1).assert_stderr_contains(&["wrong SHA-256"]);

    std::fs::remove_file(directory.path("data/cifar-100-binary.tar.gz")).unwrap();
    members.iter().for_each(|(name, bytes)| directory.write(&format!("data/cifar-100-binary/{name}"), bytes));
    for command in ["download", "train"] {
        directory
            .run(&format!("{command} --data cifar100"))
            .assert_exit_code(1)
            .assert_stderr_contains(&["cannot be verified", "--data data"]);
    }
}
