//! Pretrained weights, from a file and from a loopback hub, and what fine-tuning takes from them.

use crate::server::{Server, send_response};
use crate::support::*;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;

const TRAIN: &str = "train --data colours --size 48 --epochs 1";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TIMM_CONFIG: &str = r#"{"pretrained_cfg": {"input_size": [3, 224, 224], "interpolation": "bicubic",
    "crop_pct": 0.75, "mean": [0.5, 0.5, 0.5], "std": [0.25, 0.25, 0.25]}}"#;

/// A random ResNet-18 as torchvision would save it.
fn generate_state_dict() -> Vec<u8> {
    let mut layers = vec![("conv1".to_owned(), "bn1".to_owned(), vec![64, 3, 7, 7])];
    for (stage, block) in (0..4).flat_map(|stage| [(stage, 0), (stage, 1)]) {
        let (name, width, is_strided) = (format!("layer{}.{block}", stage + 1), 64 << stage, stage > 0 && block == 0);
        let in_channels = if is_strided { width / 2 } else { width };
        layers.push((format!("{name}.conv1"), format!("{name}.bn1"), vec![width, in_channels, 3, 3]));
        layers.push((format!("{name}.conv2"), format!("{name}.bn2"), vec![width, width, 3, 3]));
        if is_strided {
            layers.push((
                format!("{name}.downsample.0"),
                format!("{name}.downsample.1"),
                vec![width, in_channels, 1, 1],
            ));
        }
    }
    let (mut random, mut tensors) = (fastrand::Rng::with_seed(0), BTreeMap::new());
    let mut add_tensor = |name: String, shape: &[usize], mean: f32, range: f32| {
        let values: Vec<_> = (0..shape.iter().product()).map(|_| mean + range * (random.f32() - 0.5)).collect();
        tensors.insert(name, (shape.to_vec(), values));
    };
    for (conv, norm, shape) in layers {
        add_tensor(format!("{conv}.weight"), &shape, 0.0, (12.0 / shape[1..].iter().product::<usize>() as f32).sqrt());
        for (name, mean) in [("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)] {
            add_tensor(format!("{norm}.{name}"), &shape[..1], mean, 0.2);
        }
    }
    add_tensor("fc.weight".into(), &[1000, 512], 0.0, 0.1);
    let views = tensors.iter().map(|(name, (shape, values))| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

fn create_directory() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.create_class_directories("colours", &["a", "b", "c"], 20);
    directory
}

fn read_card(directory: &TestDirectory, run: &str) -> serde_json::Value {
    let (_, header) = SafeTensors::read_metadata(&directory.read(&format!("{run}/model.safetensors"))).unwrap();
    serde_json::from_str::<serde_json::Value>(&header.metadata().as_ref().unwrap()["cifar"]).unwrap()["content"].take()
}

/// `stored_size`, `crop_size` and the input size.
fn read_sizes(directory: &TestDirectory, run: &str) -> [f64; 3] {
    let card = read_card(directory, run);
    [&card["preprocessing"]["stored_size"], &card["preprocessing"]["crop_size"], &card["size"]].map(get_number)
}

#[test]
fn a_torchvision_file_is_fine_tuned_with_its_early_layers_frozen_and_the_run_repeats() {
    let (directory, original) = (create_directory(), generate_state_dict());
    directory.write("resnet.safetensors", &original);
    let command = format!("{TRAIN} --init resnet.safetensors --set train.freeze=layer2 --set schedule.average=1");
    directory.run(&format!("{command} --run first"));
    assert_eq!(read_sizes(&directory, "first"), [54.0, 48.0, 48.0]);
    directory.run_successfully("export --run first --output tuned.safetensors");
    let tuned = directory.read("tuned.safetensors");
    let [original, tuned] = [&original, &tuned].map(|bytes| SafeTensors::deserialize(bytes).unwrap());
    for (name, tensor) in original.iter().filter(|(name, _)| !name.contains("running") || *name < "layer3") {
        let is_frozen = !["layer3", "layer4", "fc"].iter().any(|prefix| name.starts_with(prefix));
        assert_eq!(tuned.tensor(name).unwrap() == tensor, is_frozen, "{name}");
    }

    let repeated = directory.run("train --config first/config.toml --threads 3 --run second");
    assert!(!repeated.stderr.contains("no effect"), "{}", repeated.stderr);
    assert!(directory.read("first/model.safetensors") == directory.read("second/model.safetensors"));
    let unknown_layer = directory.run(&format!("{command} --set train.freeze=layer5"));
    unknown_layer.assert_exit_code(2).assert_stderr_contains(&["train.freeze", "layer4, backbone"]);
}

#[test]
fn the_fitted_head_classifies_before_any_step_and_records_keep_their_own_size() {
    let directory = TestDirectory::new();
    directory.write("resnet.safetensors", generate_state_dict());
    directory.write("own.tar.gz", create_archive("own", &generate_members()));
    let options = "--size 48 --epochs 0.01 --lr 0 --set train.freeze=backbone --json --run run";
    let summary = directory.run_successfully(&format!("train --data own.tar.gz --init resnet.safetensors {options}"));
    assert_eq!(summary.parse_json()["accuracy"], 1.0);
    assert_eq!(read_sizes(&directory, "run"), [32.0, 28.0, 48.0]);
    directory.save_image("red.png", generate_image(2, 0));
    assert_eq!(directory.run_successfully("predict red.png --run run --format jsonl").parse_json()["label"], "red");
}

#[test]
fn a_hub_model_is_verified_cached_and_brings_its_preprocessing() {
    let (directory, weights) = (create_directory(), generate_state_dict());
    let digest: String = Sha256::digest(&weights).iter().map(|byte| format!("{byte:02x}")).collect();
    let server = Server::start(move |request, _, stream| match &request.path {
        path if path.contains("/main/") => {
            let headers = format!("Location: /storage\r\nX-Repo-Commit: {COMMIT}\r\nX-Linked-ETag: \"{digest}\"");
            send_response(stream, &format!("302 Found\r\n{headers}"), 0, &[]);
        }
        path if path.ends_with("config.json") => {
            send_response(stream, "200 OK", TIMM_CONFIG.len(), TIMM_CONFIG.as_bytes())
        }
        _ => send_response(stream, "200 OK", weights.len(), &weights),
    });
    let train = |options: &str, offline: &str| -> CommandOutput {
        let mut command = directory.create_command(&format!("{TRAIN} {options}"));
        command.env_remove("HF_HUB_CACHE").env("HF_HOME", "hf").env("HF_ENDPOINT", &server.url);
        command.env("HF_HUB_OFFLINE", offline).output().unwrap().into()
    };
    for (run, offline) in [("online", "0"), ("offline", "1")] {
        train(&format!("--init hf:me/net --set train.freeze=backbone --run {run}"), offline).assert_exit_code(0);
        assert_eq!(server.requests().len(), 3);
    }
    assert!(directory.path(&format!("hf/hub/models--me--net/snapshots/{COMMIT}/model.safetensors")).exists());
    let card = read_card(&directory, "offline");
    assert!(card["preprocessing"]["filter"] == "bicubic" && card["normalisation"]["std"][0] == 0.25, "{card}");
    assert_eq!(read_sizes(&directory, "offline"), [63.0, 48.0, 48.0]);

    // The preset's weights are pinned, so this server's are refused.
    let path = "models--timm--resnet18.tv_in1k/snapshots/bbd144b3e5565108aad885f145491d11bc6ce807/model.safetensors";
    for (offline, cause) in [("0", "wrong SHA-256"), ("1", "HF_HUB_OFFLINE")] {
        let output = train("--config finetune", offline).assert_exit_code(1);
        let output = output.assert_stderr_contains(&[cause, "https://huggingface.co/timm/resnet18.tv_in1k/resolve/"]);
        assert!(output.stderr.replace('\\', "/").contains(path) && !directory.path(&format!("hf/hub/{path}")).exists());
    }
    train("--config finetune --model resnet34", "1").assert_stderr_contains(&["resnet34.a1_in1k"]);
    train("--init hf:../net", "1").assert_exit_code(2).assert_stderr_contains(&["OWNER/NAME"]);
}

#[test]
fn init_can_change_the_input_size() {
    let directory = TestDirectory::with_model();
    directory.run("train --data shapes --init runs/fixture --size 40 --set data.fraction=0.1 --epochs 1 --run run");
    assert_eq!(read_sizes(&directory, "run"), [40.0; 3]);
}

#[test]
fn fine_tuning_is_suggested_only_for_large_images() {
    let directory = create_directory();
    for index in 0..40 {
        let image =
            image::imageops::resize(&generate_image(index % 2, index as u64), 160, 130, image::imageops::Nearest);
        directory.save_image(&format!("photos/{}/{index}.png", index % 2), image);
    }
    for (data, is_suggested) in [("photos", true), ("colours", false)] {
        let output = directory.run(&format!("train --data {data} {TINY} --epochs 1")).assert_stderr_contains(&["Plan"]);
        assert_eq!(output.stderr.contains("--config finetune"), is_suggested, "{data}");
    }
}
