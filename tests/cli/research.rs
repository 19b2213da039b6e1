//! Networks from settings, intermediate models, ensembles, embeddings and state dicts, through the real binary.

use crate::support::*;
use safetensors::SafeTensors;

fn write_layers(directory: &TestDirectory, layers: &str) {
    directory.write("layers.toml", format!("[model]\narchitecture = 'custom'\nlayers = [{layers}]"));
}

/// Each row's index and probabilities, from the file of `eval --predictions`.
fn read_probabilities(directory: &TestDirectory, options: &str) -> Vec<(String, Vec<f64>)> {
    directory.run_successfully(&format!("eval {options} --predictions logits.csv"));
    let parse_row = |line: &str| {
        let cells: Vec<_> = line.split(',').collect();
        let weights: Vec<_> = cells[2..cells.len() - 1].iter().map(|cell| cell.parse::<f64>().unwrap().exp()).collect();
        (cells[0].into(), weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect())
    };
    directory.read_text("logits.csv").lines().skip(1).map(parse_row).collect()
}

#[test]
fn a_network_from_settings_learns_repeats_and_shows_its_layers() {
    let directory = TestDirectory::new();
    write_layers(
        &directory,
        "{type = 'conv', channels = 16}, {type = 'batch_norm'}, {type = 'activation'}, {type = 'max_pool'}, \
         {type = 'residual', channels = 24, stride = 2}, {type = 'residual', channels = 24}",
    );
    // 464 in the first two layers, 9,168 and 10,464 in the blocks, and 125 in the head.
    let summary = directory
        .run_successfully("train --config layers.toml --data shapes --size 16 --epochs 5 --run first --json")
        .assert_stderr_contains(&["20,221 parameters"])
        .parse_json();
    assert!(get_number(&summary["accuracy"]) > 0.8, "{summary}");
    let report = directory.read_text("first/report.html");
    assert!(["layers.4.downsample.0", "24×4×4", "20,221"].iter().all(|text| report.contains(text)));

    let repeated = directory.run_successfully("train --config first/config.toml --threads 3 --run second");
    assert!(!repeated.stderr.contains("warning"), "{}", repeated.stderr);
    assert!(directory.read("first/model.safetensors") == directory.read("second/model.safetensors"));
    assert_eq!(directory.run_successfully("eval --run first --json").parse_json()["accuracy"], summary["accuracy"]);
}

#[test]
fn the_vgg_example_has_the_published_parameter_count() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/vgg16.toml");
    let report = TestDirectory::new().run_successfully(&format!("bench --config {example} --batch-size 1 --json"));
    // The usual 14,728,266, less the 4,224 biases that batch norm makes redundant.
    assert_eq!(report.parse_json()["parameter_count"], 14_724_042);
}

#[test]
fn a_wrong_layer_is_named() {
    let directory = TestDirectory::new();
    let pools = "{type = 'max_pool', kernel_size = 4}, ".repeat(3);
    for (layers, phrases) in [
        (pools.as_str(), ["layer 4 (max_pool)", "input is 2x2"]),
        ("{type = 'conv', channels = 0}", ["layer 2 (conv)", "channels = 0"]),
        ("{type = 'max_pool', padding = 2}", ["layer 2 (max_pool)", "padding = 2"]),
        ("{type = 'residual', channels = 8, stride = 0}", ["layer 2 (residual)", "stride = 0"]),
        ("{type = 'conv'}", ["layer 2", "`channels`"]),
        ("{type = 'batch_norm', channels = 8}", ["layer 2", "unknown field `channels`"]),
        ("{type = 'dropout'}", ["layer 2", "`residual`"]),
    ] {
        write_layers(&directory, &format!("{{type = 'conv', channels = 8}}, {layers}"));
        directory.run("train --config layers.toml").assert_exit_code(2).assert_stderr_contains(&phrases);
    }
    write_layers(&directory, "{type = 'conv', channels = 8}");
    let other_network = directory.run("train --config layers.toml --model resnet20");
    other_network.assert_exit_code(2).assert_stderr_contains(&["model.layers has no effect on resnet20"]);
    directory.run("train --model custom").assert_exit_code(2).assert_stderr_contains(&["configs/vgg16.toml"]);
}

#[test]
fn saved_epochs_and_checkpoints_score_as_they_did_in_training_and_know_their_images() {
    let directory = TestDirectory::new();
    directory.create_class_directories("colours", &["a", "b", "c"], 60);
    directory.run_successfully(&format!("train --data colours {TINY} --epochs 5 --set train.save_every=2 --run run"));
    let saved = (1..=5).filter(|epoch| directory.path(&format!("run/model-epoch-{epoch}.safetensors")).exists());
    assert_eq!(Vec::from_iter(saved), [2, 4]);
    let list_logits = |name: &str| read_probabilities(&directory, &format!("--run run/{name}.safetensors --no-tta"));
    assert_eq!(list_logits("checkpoint"), list_logits("model"));
    assert_eq!(list_logits("checkpoint-previous"), list_logits("model-epoch-4"));
    assert_ne!(list_logits("model-epoch-2"), list_logits("model-epoch-4"));

    // Away from its run, a checkpoint still excludes its training images from other data.
    directory.write("lone.safetensors", directory.read("run/checkpoint.safetensors"));
    for class in ["a", "b"] {
        std::fs::create_dir_all(directory.path("other/test")).unwrap();
        std::fs::rename(directory.path(&format!("colours/{class}")), directory.path(&format!("other/test/{class}")))
            .unwrap();
    }
    directory.create_class_directories("other/train", &["a", "b"], 2);
    let [checkpoint, model] = ["lone.safetensors", "run"]
        .map(|path| directory.run_successfully(&format!("eval --run {path} --data other --json")).parse_json());
    assert!(checkpoint["images"] == model["images"] && get_number(&model["images"]) < 50.0, "{checkpoint}");
}

#[test]
fn an_ensemble_averages_probabilities_on_the_images_that_all_its_models_held_out() {
    let directory = TestDirectory::new();
    let train = format!("train --data shapes {TINY} --set data.fraction=0.3 --epochs 2");
    // Without a validation split, every temperature is 1.
    directory.run(&format!("{train} --set data.validation=0 --seeds 1..2 --run group"));
    let [first, second, ensemble] = ["--run group/seed-1", "--run group/seed-2", "--run group"]
        .map(|options| read_probabilities(&directory, options));
    assert_eq!(ensemble, read_probabilities(&directory, "--run group/seed-1 --run group/seed-2"));
    assert_eq!(ensemble.len(), 500);
    for (((_, first), (_, second)), (_, mean)) in first.iter().zip(&second).zip(&ensemble) {
        assert!((0..5).all(|class| ((first[class] + second[class]) / 2.0 - mean[class]).abs() < 1e-5));
    }

    directory.run(&format!("{train} --set data.validation=600 --run a"));
    directory.run(&format!("{train} --set data.validation=600 --set data.split_seed=1 --size 16 --run b"));
    let [a, b, both] = ["--run a", "--run b", "--run a --run b"].map(|options| {
        Vec::from_iter(read_probabilities(&directory, &format!("{options} --split val")).into_iter().map(|row| row.0))
    });
    assert_eq!(both, Vec::from_iter(a.into_iter().filter(|index| b.contains(index))));
    assert!((1..600).contains(&both.len()));

    directory.create_class_directories("colours", &["a", "b"], 20);
    directory.run(&format!("train --data colours {TINY} --epochs 1 --run other"));
    directory.run("eval --run a --run other").assert_exit_code(2).assert_stderr_contains(&["different classes"]);
}

#[test]
fn embeddings_times_the_exported_head_are_the_predictions() {
    let directory = TestDirectory::with_model();
    directory.create_class_directories("images", &["a", "c"], 2);
    directory.write("images/b.png", "not an image");
    for _ in 0..2 {
        directory.run_successfully("export --output weights.safetensors");
    }
    let bytes = directory.read("weights.safetensors");
    let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
    let card: serde_json::Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["cifar_export"]).unwrap();
    let head: Vec<f32> =
        bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&bytes).unwrap().tensor("fc.weight").unwrap().data());

    let output = directory.run("predict images --no-tta --format jsonl --embeddings features.npy").assert_exit_code(3);
    let bytes = directory.read("features.npy");
    let array = npyz::NpyFile::new(&bytes[..]).unwrap();
    assert_eq!(array.shape(), [5, 16]);
    for (features, prediction) in array.into_vec::<f32>().unwrap().chunks(16).zip(output.parse_json_lines()) {
        if prediction["error"].is_string() {
            assert!(features.iter().all(|feature| feature.is_nan()));
            continue;
        }
        let compute_logit = |row: &[f32]| f64::from(row.iter().zip(features).map(|(a, b)| a * b).sum::<f32>());
        let weights = head.chunks(16).map(|row| (compute_logit(row) / get_number(&card["temperature"])).exp());
        let confidence = weights.clone().fold(0.0, f64::max) / weights.sum::<f64>();
        assert!((confidence - get_number(&prediction["confidence"])).abs() < 1e-4, "{prediction}");
    }
}

#[test]
fn export_refuses_an_extension_that_it_does_not_write() {
    let directory = TestDirectory::with_model();
    directory.run("export --output model.pt").assert_exit_code(2).assert_stderr_contains(&[".pt", ".safetensors"]);
    assert_eq!(directory.path("").read_dir().unwrap().count(), 1);
}
