use crate::support::*;

#[test]
fn predict_and_eval_agree_on_classes_and_confidences() {
    let directory = TestDirectory::with_model();
    directory.create_class_directories("set", &["circle", "cross", "ring"], 9);
    for options in ["", "--no-tta"] {
        let scores = directory
            .run_successfully(&format!("eval --data set --json --predictions logits.csv {options}"))
            .parse_json();
        let predictions =
            directory.run_successfully(&format!("predict set --format jsonl --top 5 {options}")).parse_json_lines();
        let parse_numbers = |line: &str| line.split(',').take(7).map(|cell| cell.parse().unwrap()).collect();
        let rows: Vec<Vec<f64>> = directory.read_text("logits.csv").lines().skip(1).map(parse_numbers).collect();
        assert_eq!((rows.len(), predictions.len(), scores["accuracy_tta"].is_null()), (27, 27, !options.is_empty()));
        let mut loss = 0.0;
        for (index, (row, prediction)) in rows.iter().zip(&predictions).enumerate() {
            let predicted_class = (0..5).max_by(|&a, &b| row[2 + a].total_cmp(&row[2 + b])).unwrap();
            assert_eq!(
                (row[0], row[1], &prediction["label"]),
                (index as f64, (index / 9) as f64, &scores["classes"][predicted_class])
            );
            let true_class =
                prediction["top"].as_array().unwrap().iter().find(|rank| rank["label"] == scores["classes"][index / 9]);
            loss -= get_number(&true_class.unwrap()["confidence"]).ln() / 27.0;
        }
        assert!((loss - get_number(&scores["loss"])).abs() < 1e-9);
    }
}

#[test]
fn eval_output_fits_80_columns_and_its_splits_are_disjoint() {
    let directory = TestDirectory::with_model();
    let text = directory
        .run_successfully("eval")
        .assert_stdout_contains(&[
            "with test-time augmentation",
            "single view",
            "95% interval",
            "ECE",
            "precision",
            "Confusion",
        ])
        .stdout;
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    let mut indices = Vec::new();
    for split in ["train", "val"] {
        directory.run_successfully(&format!("eval --no-tta --split {split} --predictions p.csv"));
        indices.extend(
            directory
                .read_text("p.csv")
                .lines()
                .skip(1)
                .map(|line| line.split(',').next().unwrap().parse::<usize>().unwrap()),
        );
    }
    indices.sort_unstable();
    assert_eq!(indices, Vec::from_iter(0..2000));
}

#[test]
fn the_test_set_influences_nothing_and_confidence_is_calibrated() {
    let directory = TestDirectory::new();
    let train = |run: &str, test_seed| {
        // A fifth of the labels are wrong, so a calibrated model has about 80% confidence.
        for (name, records, seed) in [("data_batch_1.bin", 3000, 0), ("test_batch.bin", 500, test_seed)] {
            let mut batch = generate_batch(records, 2, 1, seed);
            batch.chunks_mut(3073).step_by(5).for_each(|record| record[0] ^= 1);
            directory.write(&format!("set/{name}"), batch);
        }
        let options = "--epochs 2 --set data.validation=500 --set train.label_smoothing=0.6 --json";
        let summary =
            directory.run_successfully(&format!("train --data set {TINY} {options} --run {run}")).parse_json();
        // Sampling alone gives 500 images in 8 bins an error of 0.04, with a deviation of 0.011. Uncalibrated, this
        // label smoothing would give a confidence of 0.62 and an error of 0.18.
        assert!(get_number(&summary["ece"]) < 0.08, "{summary}");
        let model = directory.read(&format!("{run}/model.safetensors"));
        let header = u64::from_le_bytes(model[..8].try_into().unwrap()) as usize;
        (summary["val_accuracy"].clone(), model[8 + header..].to_vec())
    };
    assert!(train("a", 1) == train("b", 2));
}

#[test]
fn low_confidence_is_marked_unsure() {
    let directory = TestDirectory::with_model();
    directory.create_class_directories("noise", &["a", "b", "c", "d"], 5);
    let low_confidence_count = directory
        .run_successfully("predict noise --format jsonl")
        .parse_json_lines()
        .iter()
        .filter(|prediction| get_number(&prediction["confidence"]) < 0.7)
        .count();
    let marked_count =
        directory.run_successfully("predict noise").stdout.lines().filter(|line| line.contains("% unsure")).count();
    assert!(low_confidence_count > 0 && marked_count == low_confidence_count);
}

#[test]
fn compare_groups_seeds_and_flags_repeats_and_noise() {
    let directory = TestDirectory::new();
    let summaries = directory
        .run_successfully(&format!("train --data shapes {TINY} --seeds 1..2 --run runs/a --json"))
        .assert_stderr_contains(&["cifar compare"])
        .parse_json_lines();
    directory
        .run_successfully(&format!("train --data shapes {TINY} --seed 1 --run runs/b --set train.gpu_precision=f32"));
    let groups = directory.run_successfully("compare runs --format jsonl").parse_json_lines();
    let pair = groups.iter().find(|group| group["runs"] == 2).unwrap();
    let [first, second] = [0, 1].map(|run| get_number(&summaries[run]["accuracy_tta"]));
    assert!((get_number(&pair["accuracy_tta"]["mean"]) - (first + second) / 2.0).abs() < 1e-12);
    assert!((get_number(&pair["accuracy_tta"]["std"]) - (first - second).abs() / 2f64.sqrt()).abs() < 1e-12);
    assert_eq!(pair["settings"], serde_json::json!({ "train.gpu_precision": "f16" }));
    directory.run_successfully("compare runs").assert_stdout_contains(&["train.gpu_precision=\"f32\"", "within noise"]);
    assert_eq!(
        csv::Reader::from_reader(directory.run_successfully("compare runs --format csv").stdout.as_bytes())
            .records()
            .flatten()
            .count(),
        2
    );

    directory.run_successfully("train --config runs/a/seed-1/config.toml --run again");
    directory.run_successfully("compare runs/a again").assert_stderr_contains(&["repeated seeds [1]"]);
}

#[test]
fn the_report_is_one_file_with_every_section() {
    let directory = TestDirectory::new();
    directory.run_successfully(&format!("train --data shapes {TINY} --run run"));
    let page = directory.read_text("run/report.html");
    for heading in [
        "Accuracy",
        "Loss",
        "Learning rate",
        "Confusion matrix",
        "Each class",
        "Reliability",
        "Most confident mistakes",
        "Augmented",
        "Settings",
    ] {
        assert!(page.contains(&format!("<h2>{heading}")), "{heading}");
    }
    assert_eq!(page.matches("src=\"").count(), page.matches("src=\"data:image/png").count());
    assert!(!page.contains("http-equiv"));
}
