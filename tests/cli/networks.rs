//! The networks other than airbench, and their recipes, through the real binary.

use crate::support::*;

const SHORT_RUN: &str = "--data colours --backend cpu --epochs 1";

#[test]
fn resnet20_learns_with_its_preset_and_without_one() {
    let directory = TestDirectory::new();
    for options in
        ["--set model.architecture=resnet20", "--config resnet20 --set augment.shift=1 --set train.batch_size=32"]
    {
        let summary = directory
            .run_successfully(&format!("train --data shapes --set data.size=16 --epochs 4 --json {options}"))
            .parse_json();
        assert!(get_number(&summary["accuracy"]) > 0.8, "{options}: {summary}");
    }
}

#[test]
fn every_family_trains_repeats_predicts_and_exports() {
    let directory = TestDirectory::new();
    directory.create_class_directories("colours", &["a", "b", "c"], 10);
    directory.save_image("image.png", generate_image(0, 0));
    for (name, size) in [("resnet20", 12), ("resnet18", 8), ("wrn-10-2", 12), ("vgg11", 32)] {
        let options = format!("--config resnet20 --set model.architecture={name} --set data.size={size} {SHORT_RUN}");
        directory
            .run(&format!("train {options} --run {name}"))
            .assert_stderr_contains(&[&format!("{name}, learning rate 0.1")]);
        directory.run(&format!("train --config {name}/config.toml --backend cpu --threads 3 --run {name}-again"));
        let [model, repeated] =
            [name, &format!("{name}-again")].map(|run| directory.read(&format!("{run}/model.safetensors")));
        assert!(model == repeated, "{name}");
        let model = format!("--run {name}/model.safetensors");
        directory.run_successfully(&format!("predict image.png {model}")).assert_stdout_contains(&["image.png"]);
        directory.run_successfully(&format!("export {model} --output {name}.onnx"));
    }
}

#[test]
fn fine_tuning_a_resnet_on_other_classes_replaces_its_head() {
    let directory = TestDirectory::new();
    directory.create_class_directories("colours", &["a", "b", "c"], 10);
    directory.create_class_directories("other", &["a", "b"], 40);
    directory.run(&format!("train --set model.architecture=resnet20 --set data.size=12 {SHORT_RUN} --run first"));
    directory.run_successfully("train --data other --set model.init=first/model.safetensors --epochs 10 --run second");
    let model = directory.read("second/model.safetensors");
    let tensors = safetensors::SafeTensors::deserialize(&model).unwrap();
    assert_eq!(
        ["fc.weight", "fc.bias"].map(|name| tensors.tensor(name).unwrap().shape().to_vec()),
        [vec![64, 2], vec![2]]
    );
}

#[test]
fn an_unknown_architecture_is_rejected_with_the_known_ones() {
    let directory = TestDirectory::new();
    directory.run("train --set model.architecture=resnet21").assert_exit_code(2).assert_stderr_contains(&[
        "resnet21",
        "resnet20",
        "wrn-DEPTH-WIDTH",
    ]);
    directory
        .run("train --set model.architecture=wrn-15-4")
        .assert_exit_code(2)
        .assert_stderr_contains(&["DEPTH of 10, 16"]);
}

#[test]
fn settings_that_a_network_does_not_read_are_rejected() {
    let directory = TestDirectory::new();
    for assignment in ["widths=[16,16]", "depth=3", "residual=true", "whitening=false"] {
        let key = format!("model.{}", assignment.split_once('=').unwrap().0);
        for command in ["train --data shapes --run rejected", "bench"] {
            let output = directory.run(&format!("{command} --config resnet20 --set model.{assignment}"));
            output.assert_exit_code(2).assert_stderr_contains(&[&key, "has no effect on resnet20"]);
        }
    }
    assert!(!directory.path("rejected").exists());
}

#[test]
fn a_resnet_run_from_an_airbench_preset_resumes_and_repeats() {
    let directory = TestDirectory::new();
    directory.create_class_directories("colours", &["a", "b", "c"], 10);
    let options = "--config best --set model.architecture=resnet20 --set data.size=16 --set model.whitening=true";
    for options in [format!("{options} --run first"), "--config first/config.toml --run second".into()] {
        directory.run(&format!("train {options} {SHORT_RUN}")).assert_stderr_contains(&["resnet20, learning rate"]);
    }
    assert!(directory.read("first/model.safetensors") == directory.read("second/model.safetensors"));
    directory
        .run(&format!("train {options} {SHORT_RUN} --run first --resume"))
        .assert_stderr_contains(&["already finished"]);
    let fine_tuning = format!("train --init first --set model.whitening=false {SHORT_RUN}");
    directory.run(&fine_tuning).assert_exit_code(2).assert_stderr_contains(&["has no effect on resnet20"]);
}

#[test]
fn bench_names_the_architecture() {
    let (directory, command) =
        (TestDirectory::new(), "bench --config resnet20 --set data.size=8 --set train.batch_size=8");
    assert!(!directory.run_successfully(command).assert_stdout_contains(&["resnet20, 8x8"]).stdout.contains("widths"));
    let report = directory.run_successfully(&format!("{command} --json")).parse_json();
    assert!(report["architecture"] == "resnet20" && report["widths"].is_null(), "{report}");
}

#[test]
fn flags_override_the_network_the_sizes_and_the_rate_of_the_chosen_optimiser() {
    let directory = TestDirectory::new();
    directory.create_class_directories("colours", &["a", "b", "c"], 10);
    for (kind, rate_key) in [("muon", "muon_lr"), ("sgd", "filter_lr"), ("classic_sgd", "lr")] {
        let flags = "--model wrn-10-1 --batch-size 7 --size 12 --lr 0.0123";
        directory.run(&format!("train {flags} --set data.size=9 --set optimizer.kind={kind} {SHORT_RUN} --run {kind}"));
        let text = String::from_utf8(directory.read(&format!("{kind}/config.toml"))).unwrap();
        let config: toml::Table = text.parse().unwrap();
        assert_eq!(config["model"]["architecture"].as_str(), Some("wrn-10-1"));
        assert_eq!(config["train"]["batch_size"].as_integer(), Some(7));
        assert_eq!(config["data"]["size"].as_integer(), Some(12));
        assert_eq!(config["optimizer"][rate_key].as_float(), Some(0.0123));
    }
}
