use crate::support::*;

#[test]
fn custom_batches_load_from_an_archive_a_directory_or_its_parent_with_a_note() {
    let directory = TestDirectory::new();
    directory.write("own.tar.gz", create_archive("anything", &generate_members()));
    generate_members()
        .iter()
        .for_each(|(name, bytes)| directory.write(&format!("parent/cifar-10-batches-bin/{name}"), bytes));
    let summaries = ["own.tar.gz", "parent", "parent/cifar-10-batches-bin"].map(|source| {
        directory
            .run_successfully(&format!("train --data {source} {TINY} --epochs 6 --json"))
            .assert_stderr_contains(&["not the official"])
            .parse_json()
    });
    assert!(
        summaries
            .iter()
            .all(|summary| summary["data_fingerprint"] == summaries[0]["data_fingerprint"]
                && summary["test_images"] == 30)
    );
    assert_eq!(
        directory.run_successfully("eval --json").parse_json()["classes"],
        serde_json::json!(["dark", "dull", "red"])
    );
}

#[test]
fn wrong_editions_and_broken_batches_are_named() {
    let directory = TestDirectory::new();
    directory.write("python.tar.gz", create_archive("cifar-10-batches-py", &[("data_batch_1".into(), vec![0; 9])]));
    directory.write("matlab/data_batch_1.mat", "x");
    directory.write("cut/data_batch_1.bin", &generate_batch(2, 2, 1, 0)[..4000]);
    directory
        .run("train --data python.tar.gz")
        .assert_exit_code(1)
        .assert_stderr_contains(&["data_batch_1", "not a complete pickle"]);
    directory
        .run("train --data matlab")
        .assert_exit_code(1)
        .assert_stderr_contains(&["Matlab edition", "cifar download"]);
    directory
        .run("train --data cut")
        .assert_exit_code(1)
        .assert_stderr_contains(&["data_batch_1.bin", "3073-byte records"]);
    directory.run("train --data absent").assert_exit_code(2).assert_stderr_contains(&["no data at"]);
}

#[test]
fn cifar100s_layout_uses_fine_labels_and_reports_top_5() {
    let directory = TestDirectory::new();
    let names = (0..100).map(|class| format!("class_{class}\n")).collect::<String>();
    let members = [
        ("train.bin", generate_batch(600, 100, 2, 0)),
        ("test.bin", generate_batch(100, 100, 2, 1)),
        ("fine_label_names.txt", names.into()),
    ];
    directory.write(
        "data/cifar-100-binary.tar.gz",
        create_archive("cifar-100-binary", &members.map(|(name, bytes)| (name.into(), bytes))),
    );
    directory
        .run_successfully(&format!("train --data cifar100 {TINY} --epochs 15 --set data.validation=100"))
        .assert_stderr_contains(&["not the official file"]);
    // Only 27 colours tell the 100 classes apart, so several share each.
    let scores = directory.run_successfully("eval --json").parse_json();
    assert!(get_number(&scores["top5_accuracy"]) > get_number(&scores["accuracy_tta"]) + 0.2, "{scores}");
    let text =
        directory.run_successfully("eval").assert_stdout_contains(&["top-5", "Most confused pairs", "class_99"]).stdout;
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
}

#[test]
fn classes_are_matched_by_name() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["1", "2", "10"], 40);
    let summary = directory
        .run_successfully(&format!("train --data set {TINY} --epochs 8 --json"))
        .assert_stderr_contains(&["1 40, 10 40, 2 40", "no test split"])
        .parse_json();
    assert_eq!(directory.run_successfully("eval --json").parse_json()["images"], summary["test_images"]);

    directory.save_image("other/2/a.png", generate_image(1, 7));
    directory.save_image("other/0/a.png", generate_image(0, 7));
    let scores = directory
        .run_successfully("eval --data other --json")
        .assert_stderr_contains(&["class 0 is unknown"])
        .parse_json();
    assert_eq!(scores["confusion"], serde_json::json!([[0, 0, 0], [0, 0, 0], [0, 0, 1]]));

    directory.save_image("set/2/new.png", generate_image(1, 8));
    directory.run_successfully("eval").assert_stderr_contains(&["has changed since training"]);
}

#[test]
fn split_directories_are_case_insensitive_and_invalid_files_are_reported() {
    let directory = TestDirectory::new();
    for (split, count) in [("set/Train", 30), ("set/VALID", 6), ("set/test", 5)] {
        directory.create_class_directories(split, &["a", "b"], count);
    }
    directory.write("set/Train/a/duplicate.png", directory.read("set/test/a/1.png"));
    directory.write("set/Train/b/broken.png", "?");
    directory.write("set/Train/nothing/.DS_Store", "?");
    let output = directory.run(&format!("train --data set {TINY} --epochs 10 --json")).assert_exit_code(3);
    let summary = output
        .assert_stderr_contains(&[
            "duplicate.png is identical to",
            "broken.png",
            "nothing has no usable images",
            "its test split",
        ])
        .parse_json();
    assert_eq!(["train_images", "val_images", "test_images"].map(|key| get_number(&summary[key])), [60.0, 12.0, 10.0]);
}

#[test]
fn identical_images_share_a_split() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["a", "b"], 60);
    for (class, index) in ["a", "b"].into_iter().flat_map(|class| (0..60).map(move |index| (class, index))) {
        directory.write(&format!("set/{class}/{index}.png.png"), directory.read(&format!("set/{class}/{index}.png")));
    }
    let output = directory.run_successfully(&format!("train --data set {TINY} --epochs 8 --json"));
    let summary = output.parse_json();
    // In name order, an image and its copy are neighbours.
    let [train, val, test] = ["train", "val", "test"].map(|split| {
        let scores =
            directory.run_successfully(&format!("eval --split {split} --predictions used.csv --json")).parse_json();
        assert_eq!(scores["images"], summary[format!("{split}_images")]);
        let original = |line: &str| line.split(',').next().unwrap().parse::<usize>().unwrap() / 2;
        directory.read_text("used.csv").lines().skip(1).map(original).collect::<std::collections::BTreeSet<_>>()
    });
    assert_eq!(train.len() + val.len() + test.len(), 120);
    assert!(train.is_disjoint(&val) && train.is_disjoint(&test) && val.is_disjoint(&test));
}

#[test]
fn a_class_may_be_called_train_but_one_class_is_an_error() {
    let directory = TestDirectory::new();
    directory.create_class_directories("vehicles", &["bus", "train"], 20);
    directory.run_successfully("download --data vehicles").assert_stderr_contains(&["bus 20, train 20"]);
    directory.create_class_directories("one-class", &["a"], 20);
    directory.run("train --data one-class").assert_exit_code(1).assert_stderr_contains(&["at least two classes"]);
}

#[test]
fn auto_settings_follow_the_data_and_given_ones_do_not() {
    let directory = TestDirectory::new();
    for (split, image_count) in [("train", 75), ("val", 10), ("test", 10)] {
        directory.create_class_directories(&format!("set/{split}"), &["a", "b"], image_count);
    }
    directory
        .run_successfully(&format!("train --data set {TINY} --run auto"))
        .assert_stderr_contains(&["150 images for training, 20 for validation", "batches of 30"]);
    assert!(!directory.read_text("auto/config.toml").contains("\"auto\""));
    directory
        .run_successfully(&format!(
            "train --data set {TINY} --run given --epochs 20 --set train.batch_size=500 --set data.validation=0"
        ))
        .assert_stdout_contains(&["uncalibrated"]);
    assert!(directory.read_text("given/config.toml").contains("batch_size = 500"));
    directory.run_successfully("predict set/val/a/1.png --run given").assert_stderr_contains(&["uncalibrated"]);
    directory
        .run("train --data set --set data.validation=1000")
        .assert_exit_code(2)
        .assert_stderr_contains(&["data.validation = 1000"]);
}

#[test]
fn subsets_train_on_the_listed_images_only() {
    let directory = TestDirectory::new();
    directory
        .write("some.txt", format!("\u{feff}{}", (100..500).map(|index| format!("{index}\r\n")).collect::<String>()));
    directory.run_successfully(&format!("train --data shapes {TINY} --epochs 12 --set data.validation=0 --set data.indices=some.txt --set data.fraction=0.5"));
    directory.run_successfully("eval --split train --predictions used.csv");
    let used: Vec<usize> = directory
        .read_text("used.csv")
        .lines()
        .skip(1)
        .map(|line| line.split(',').next().unwrap().parse().unwrap())
        .collect();
    assert!(used.len() == 200 && used.iter().all(|index| (100..500).contains(index)));
    directory.write("some.txt", "1\n2000\n");
    directory
        .run("train --data shapes --set data.indices=some.txt")
        .assert_exit_code(2)
        .assert_stderr_contains(&["line 2", "0 to 1999"]);
}

#[test]
fn fine_tuning_keeps_the_backbone_and_replaces_the_head() {
    let directory = TestDirectory::with_model();
    directory.create_class_directories("set", &["a", "b"], 40);
    directory
        .run("train --data set --init runs/fixture --set model.depth=3")
        .assert_exit_code(2)
        .assert_stderr_contains(&["model.depth = 3 conflicts"]);
    directory.run_successfully("train --data set --init runs/fixture --epochs 10 --set optimizer.kind=sgd --set optimizer.filter_lr=0 --run tuned").assert_stderr_contains(&["new head"]);
    let files = ["runs/fixture", "tuned"].map(|run| directory.read(&format!("{run}/model.safetensors")));
    let [source, tuned] = files.each_ref().map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap());
    assert!(
        ["stem.filter", "units.5.filter"]
            .iter()
            .all(|name| source.tensor(name).unwrap() == tuned.tensor(name).unwrap())
    );
    assert_eq!(tuned.tensor("head").unwrap().shape(), [16, 2]);
}

#[test]
fn mirrored_classes_are_separable_without_flip_augmentation() {
    let directory = TestDirectory::new();
    for (class, index) in ["left", "right"].into_iter().flat_map(|class| (0..40).map(move |index| (class, index))) {
        let mut random = fastrand::Rng::with_seed(index);
        let ramp = |x: u32| (if class == "left" { x } else { 47 - x } % 8 * 25) as u8;
        directory.save_image(
            &format!("set/{class}/{index}.png"),
            image::GrayImage::from_fn(48, 48, |x, _| [ramp(x) + random.u8(..40)].into()),
        );
    }
    let summary = directory.run_successfully("train --data set --set model.widths=[16,16] --set data.size=48 --set augment.mirror=off --epochs 10 --json").parse_json();
    assert_eq!(summary["accuracy_tta"], 1.0);
    let predictions =
        directory.run_successfully("predict set/left/0.png set/right/0.png --format jsonl").parse_json_lines();
    assert!(
        predictions[0]["label"] == "left"
            && predictions[1]["label"] == "right"
            && get_number(&predictions[0]["confidence"]) > 0.7
    );
}

#[test]
fn larger_images_get_more_blocks_unless_the_widths_are_given() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["a", "b"], 8);
    for (settings, widths) in [
        ("data.size=63", "[64, 256, 256]"),
        ("data.size=128", "[16, 32, 64, 256, 256]"),
        ("data.size=128 --set model.widths=[8,8]", "[8, 8]"),
    ] {
        let run = format!("run-{}", widths.len());
        let printed = format!("widths {widths}");
        directory
            .run(&format!("train --data set --epochs 1 --run {run} --set {settings}"))
            .assert_stderr_contains(&[&printed]);
        assert!(directory.read_text(&format!("{run}/config.toml")).contains(&format!("widths = {widths}")));
    }
}
