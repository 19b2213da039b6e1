//! `audit`, and the outputs that trace a mistake to its file.

use crate::drawings::draw_photo;
use crate::support::*;
use serde_json::Value;
use std::collections::BTreeSet;

const WRONG_FILES: [&str; 3] = ["set/train/a/wrong.png", "set/train/b/wrong.png", "set/test/a/wrong.png"];

fn get_path(row: &Value, key: &str) -> String {
    row[key].as_str().unwrap_or_default().replace('\\', "/")
}

/// Two classes, with `WRONG_FILES` in the other's directory.
fn create_mislabelled_set(directory: &TestDirectory) {
    directory.create_class_directories("set/train", &["a", "b"], 45);
    directory.create_class_directories("set/test", &["a", "b"], 5);
    for (seed, path) in (0..).zip(WRONG_FILES) {
        directory.save_image(path, generate_image(usize::from(path.contains("/a/")), seed));
    }
}

#[test]
fn wrong_labels_and_conflicting_copies_rank_first_and_feed_data_indices() {
    let directory = TestDirectory::new();
    create_mislabelled_set(&directory);
    directory.write("set/train/b/conflict.png", directory.read("set/train/a/3.png"));
    directory.write("set/train/a/7-copy.png", directory.read("set/train/a/7.png"));
    let arguments = format!("audit --data set {TINY} --set train.epochs=5 --backend cpu");
    let rows = directory.run_successfully(&format!("{arguments} --format jsonl --html audit.html")).parse_json_lines();
    let worst = BTreeSet::from_iter(rows[..4].iter().map(|row| get_path(row, "path")));
    assert_eq!(worst, WRONG_FILES.into_iter().chain(["set/train/b/conflict.png"]).map(String::from).collect());
    assert!(rows.is_sorted_by(|a, b| get_number(&a["score"]) >= get_number(&b["score"])));
    assert!(rows[..4].iter().all(|row| row["suggested_label"] == if row["label"] == "a" { "b" } else { "a" }));
    let duplicates = rows.iter().filter(|row| row["issue"] == "duplicate");
    let pairs =
        Vec::from_iter(duplicates.map(|row| ["path", "duplicate_of"].map(|key| get_path(row, key)[10..].to_owned())));
    assert_eq!(pairs, [["b/conflict.png", "a/3.png"], ["a/3.png", "b/conflict.png"], ["a/7.png", "a/7-copy.png"]]);
    let page = directory.read_text("audit.html");
    assert!(page.matches("<article>").count() == rows.len() && page.contains("conflict.png"));

    let table = directory.run_successfully(&format!("{arguments} --top 4 --format csv --keep keep.txt")).stdout;
    assert!(table.starts_with("index,path,issue,label,suggested_label,score,") && table.lines().count() == 5);
    let summary = directory.train_briefly("--data set --set data.indices=keep.txt --set data.validation=0 --run run");
    let trained = directory.list_scored_files("--run run --split train");
    assert!(summary["train_images"] == 91 && trained.iter().all(|path| !path.contains("wrong")), "{trained:?}");
}

#[test]
fn a_models_features_find_wrong_labels_unless_it_was_trained_on_them() {
    let directory = TestDirectory::new();
    create_mislabelled_set(&directory);
    directory.create_class_directories("other", &["a", "b", "c"], 20);
    directory.run_successfully(&format!("train --data other {TINY} --epochs 15 --run other-run"));
    let rows =
        directory.run_successfully("audit --data set --init other-run --format jsonl --backend cpu").parse_json_lines();
    assert_eq!(
        BTreeSet::from_iter(rows[..3].iter().map(|row| get_path(row, "path"))),
        WRONG_FILES.map(String::from).into()
    );
    directory
        .run("audit --data other --init other-run")
        .assert_exit_code(2)
        .assert_stderr_contains(&["trained on these"]);
    directory.run("audit --data set --folds 60").assert_exit_code(2).assert_stderr_contains(&["too few for 60 folds"]);
}

#[test]
fn photographs_are_audited_from_scratch_if_no_pretrained_weights_can_be_had() {
    let directory = TestDirectory::new();
    (0..12).for_each(|index| directory.save_image(&format!("set/{}/{index}.png", index % 2), draw_photo(index, 128)));
    let mut command = directory.create_command("audit --data set --set train.epochs=1 --backend cpu");
    command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", directory.path("empty")).env_remove("HF_HUB_CACHE");
    let output = CommandOutput::from(command.output().unwrap()).assert_exit_code(0);
    output.assert_stderr_contains(&["model.safetensors", "from scratch instead", "Fold 3 of 3"]);
}

#[test]
fn the_report_shows_original_pictures_with_their_names_and_a_large_gap() {
    let directory = TestDirectory::new();
    (0..160).for_each(|index| {
        directory.save_image(&format!("private/set/{}/photo-{index}.png", index % 2), draw_photo(index, 100))
    });
    let settings = "--set data.validation=60 --set augment.shift=0 --set augment.mirror=off --set train.scales=[1.0]";
    directory.run(&format!("train --data private/set {TINY} {settings} --epochs 60 --run run"));
    let page = directory.read_text("run/report.html");
    assert!(page.contains("photo-") && page.contains("data:image/jpeg") && !page.contains("private"));
    assert!(page.contains("overfit"));
    directory.create_class_directories("easy", &["a", "b"], 60);
    directory.run_successfully(&format!("train --data easy {TINY} --epochs 10 --run easy-run"));
    assert!(!directory.read_text("easy-run/report.html").contains("overfit"));
}

#[test]
fn copies_are_sorted_by_class_and_never_replace_a_file() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["a", "b"], 30);
    let rows = (0..60)
        .map(|index| format!("{}/{}.png,{}\n", ["a", "b"][index / 30], index % 30, ["../up", "red"][index / 30]));
    directory.write("table.csv", rows.collect::<String>());
    directory.run_successfully(&format!("train --data set --labels table.csv {TINY} --epochs 10"));
    let inputs = [("in/1/x.png", 1), ("in/2/x.png", 1), ("in/y.png", 0)];
    (0..).zip(inputs).for_each(|(seed, (path, label))| directory.save_image(path, generate_image(label, seed)));
    directory.write("in/sorted/red/x.png", "earlier");
    for _ in 0..2 {
        let output = directory.run_successfully("predict in --copy-to in/sorted --format jsonl");
        assert_eq!(output.parse_json_lines().len(), 3);
        assert_eq!(directory.read_text("in/sorted/red/x.png"), "earlier");
        for ((input, _), copy) in inputs.iter().zip(["red/x-2.png", "red/x-3.png", "_.._up/y.png"]) {
            assert_eq!(directory.read(input), directory.read(&format!("in/sorted/{copy}")));
        }
        assert_eq!(directory.path("in/sorted/red").read_dir().unwrap().count(), 3);
    }
}
