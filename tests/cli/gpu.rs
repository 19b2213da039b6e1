//! The ignored tests need a graphics adapter, and fail without one. `.ci/run` gives them lavapipe.
#![cfg(feature = "gpu")]

use crate::support::*;

#[cfg(target_os = "linux")]
#[test]
fn with_no_adapter_devices_gives_advice_auto_takes_the_cpu_and_wgpu_fails() {
    let directory = TestDirectory::new();
    let run = |arguments: &str| {
        CommandOutput::from(
            directory
                .create_command(arguments)
                .env("VK_ICD_FILENAMES", "/nonexistent")
                .env("VK_DRIVER_FILES", "/nonexistent")
                .output()
                .unwrap(),
        )
    };
    let devices = run("devices --json").assert_exit_code(0).parse_json();
    assert!(devices["cpu"]["auto"] == true && devices["advice"].as_str().unwrap().starts_with("No graphics adapter"));
    run("train --data shapes --backend gpu")
        .assert_exit_code(1)
        .assert_stderr_contains(&["No graphics adapter", "--backend cpu"]);
    run(&format!("bench {TINY} --backend auto"))
        .assert_exit_code(0)
        .assert_stderr_contains(&["on the CPU", "no GPU found, see `cifar devices`"]);
    run(&format!("train --data shapes {TINY} --backend auto"))
        .assert_exit_code(0)
        .assert_stderr_contains(&["too small to repay"]);
}

/// Runs with every shader index checked, and with a cache of self-tests of its own.
fn run_checked(directory: &TestDirectory, arguments: &str, variables: &[(&str, &str)]) -> CommandOutput {
    let mut command = directory.create_command(arguments);
    command
        .env("CIFAR_CHECK_BOUNDS", "1")
        .env("XDG_CACHE_HOME", directory.path("cache"))
        .envs(variables.iter().copied());
    // Mesa would otherwise follow `XDG_CACHE_HOME`, and compile every shader again.
    command.env("MESA_SHADER_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/mesa"));
    command.output().unwrap().into()
}

fn write_dataset(directory: &TestDirectory, train_count: usize) {
    directory.write("set/data_batch_1.bin", generate_batch(train_count, 3, 1, 0));
    directory.write("set/test_batch.bin", generate_batch(3, 3, 1, 1));
}

#[test]
#[ignore = "needs a graphics adapter"]
fn auto_reaches_the_cpu_after_any_failure_of_the_gpu() {
    let directory = TestDirectory::new();
    write_dataset(&directory, 2000);
    let train = |run: &str, options: &str, variable| {
        let arguments = format!("train --data set {TINY} --time 11s --backend auto --json --run {run} {options}");
        let output = run_checked(&directory, &arguments, &[("CIFAR_SOFTWARE_GPU", "1"), variable]).assert_exit_code(0);
        assert_eq!(output.parse_json()["backend"], "ndarray");
        output.assert_stderr_contains(&["the GPU cannot be used"])
    };
    // 137 MB hold the split-K workspace and a batch of 1, but neither a batch of 100 nor the images at 32x32.
    train("batch", "--set train.batch_size=100", ("CIFAR_GPU_MEMORY_MB", "137"))
        .assert_stderr_contains(&["a batch of 100 ", "137 MB"]);
    // CubeCL panics if it cannot open its log.
    train("panic", "", ("CUBECL_DEBUG_LOG", "set/test_batch.bin/log"))
        .assert_stderr_contains(&["the GPU failed to start"]);

    let arguments = "train --data set --set model.widths=[16,16] --set train.batch_size=1 --backend gpu";
    run_checked(&directory, arguments, &[("CIFAR_GPU_MEMORY_MB", "137")])
        .assert_exit_code(2)
        .assert_stderr_contains(&["the images need about 14"]);
}

#[test]
#[ignore = "needs a graphics adapter"]
fn a_cpu_trained_default_model_predicts_the_same_on_the_gpu() {
    let directory = TestDirectory::new();
    write_dataset(&directory, 60);
    directory.run_successfully("train --data set --epochs 4 --run run");
    directory.create_class_directories("images", &["a", "b", "c"], 2);
    let predict = |backend| {
        let arguments = format!("predict images --run run --no-tta --format jsonl --backend {backend}");
        run_checked(&directory, &arguments, &[("CIFAR_KERNELS", "portable")]).assert_exit_code(0)
    };
    let (expected, first, second) = (
        predict("cpu").parse_json_lines(),
        predict("wgpu").assert_stderr_contains(&["f16", "checking"]),
        predict("wgpu"),
    );
    assert!(!second.stderr.contains("checking") && second.stdout == first.stdout, "{}", second.stderr);
    assert_eq!((expected.len(), first.parse_json_lines().len()), (6, 6));
    for (actual, expected) in first.parse_json_lines().iter().zip(&expected) {
        assert_eq!(actual["label"], expected["label"]);
        assert!((get_number(&actual["confidence"]) - get_number(&expected["confidence"])).abs() < 0.01);
    }
}

#[test]
#[ignore = "needs a graphics adapter"]
fn the_default_network_trains_at_its_real_widths() {
    let directory = TestDirectory::new();
    write_dataset(&directory, 6);
    let arguments = "train --data set --epochs 2 --set data.validation=0 --backend wgpu --json";
    assert!(
        run_checked(&directory, arguments, &[]).assert_exit_code(0).parse_json()["kernels"]
            .as_str()
            .unwrap()
            .ends_with("f16")
    );
}

#[test]
#[ignore = "needs a graphics adapter"]
fn a_step_of_the_default_layers_launches_at_most_70_shaders() {
    let arguments = "bench --set model.widths=[16,16,16] --set train.batch_size=2 --backend gpu --json";
    let launch_count =
        get_number(&run_checked(&TestDirectory::new(), arguments, &[]).assert_exit_code(0).parse_json()["launches"]);
    assert!((1.0..=70.0).contains(&launch_count), "{launch_count}");
}

#[test]
#[ignore = "needs a graphics adapter"]
fn an_f16_run_resumes_to_the_same_bytes() {
    let directory = TestDirectory::new();
    write_dataset(&directory, 60);
    let arguments = format!("train --data set {TINY} --epochs 2 --backend gpu --run run --resume");
    run_checked(&directory, &arguments, &[]).assert_exit_code(0);
    let (model, checkpoint) = (directory.read("run/model.safetensors"), directory.read("run/checkpoint.safetensors"));
    assert!(String::from_utf8_lossy(&checkpoint).contains(r#"finite_step_count\":4"#));
    for file in ["summary.json", "model.safetensors", "checkpoint.safetensors"] {
        std::fs::remove_file(directory.path(&format!("run/{file}"))).unwrap();
    }
    run_checked(&directory, &arguments, &[]).assert_exit_code(0).assert_stderr_contains(&["from step 2 of 4"]);
    assert!(directory.read("run/model.safetensors") == model);
    assert!(
        String::from_utf8_lossy(&directory.read("run/checkpoint.safetensors")).contains(r#"finite_step_count\":4"#)
    );
}

#[test]
#[ignore = "needs a graphics adapter"]
fn auto_never_takes_a_software_adapter() {
    let directory = TestDirectory::new();
    let adapter = &directory.run_successfully("devices --json").parse_json()["adapters"][0];
    let real = adapter["kind"] != "software";
    assert_eq!(adapter["auto"], real);
    directory.run_successfully("devices").assert_stdout_contains(&[adapter["name"].as_str().unwrap(), "matrix units"]);
    assert!(
        real || directory.run_successfully(&format!("bench {TINY} --backend auto --json")).parse_json()["backend"]
            == "ndarray"
    );
    directory.run("bench --backend gpu --device 99").assert_exit_code(2).assert_stderr_contains(&["--device"]);
}

#[test]
#[ignore = "needs a graphics adapter"]
fn checkpoints_and_models_move_between_cpu_and_gpu() {
    let directory = TestDirectory::new();
    directory.copy_fixture("run", &["config.toml", "checkpoint.safetensors"]);
    let on_gpu = directory
        .run_successfully("train --resume --run run --backend wgpu --json")
        .assert_stderr_contains(&["Training on the GPU"])
        .parse_json();
    let on_cpu = directory.run_successfully("eval --run run --json").parse_json();
    assert!(on_gpu["backend"] == "wgpu" && get_number(&on_gpu["accuracy_tta"]) > 0.8);
    assert!((get_number(&on_gpu["accuracy_tta"]) - get_number(&on_cpu["accuracy_tta"])).abs() < 0.02);

    ["summary.json", "checkpoint.safetensors"]
        .iter()
        .for_each(|file| std::fs::remove_file(directory.path(&format!("run/{file}"))).unwrap());
    assert_eq!(
        directory
            .run_successfully("train --resume --run run --json")
            .assert_stderr_contains(&["Resuming"])
            .parse_json()["backend"],
        "ndarray"
    );
}

#[test]
#[ignore = "needs a graphics adapter"]
fn grey_images_train_in_f16_by_default() {
    let directory = TestDirectory::new();
    for (label, index) in (0..2).flat_map(|label| (0..60).map(move |index| (label, index))) {
        let image = image::DynamicImage::from(generate_image(6 * label, (60 * label + index) as u64));
        directory.save_image(&format!("grey/{label}/{index}.png"), image.into_luma8());
    }
    let summary =
        directory.run_successfully(&format!("train --data grey {TINY} --epochs 8 --backend gpu --json")).parse_json();
    assert!(summary["kernels"].as_str().unwrap().ends_with("f16") && get_number(&summary["accuracy_tta"]) > 0.9);
}

#[test]
#[ignore = "needs a graphics adapter"]
fn batches_of_1_7_and_2000_give_the_cpus_loss() {
    let directory = TestDirectory::new();
    directory.write("set/data_batch_1.bin", generate_batch(2000, 3, 1, 0));
    directory.write("set/test_batch.bin", generate_batch(3, 3, 1, 1));
    for (batch, epochs, precision) in [(1, 0.001, "f32"), (7, 0.005, "f16"), (2000, 1.0, "f32")] {
        let [cpu, gpu] = ["cpu", "gpu"].map(|backend| {
            let settings =
                format!("--set train.batch_size={batch} --set train.gpu_precision={precision} --set data.validation=0");
            let mut command = directory.create_command(&format!(
                "train --data set {TINY} {settings} --epochs {epochs} --backend {backend} --run {backend}{batch} --json"
            ));
            let summary = CommandOutput::from(command.env("CIFAR_KERNELS", "portable").output().unwrap())
                .assert_exit_code(0)
                .parse_json();
            assert!(backend == "cpu" || summary["kernels"].as_str().unwrap().ends_with(precision));
            directory
                .read_text(&format!("{backend}{batch}/metrics.csv"))
                .lines()
                .nth(1)
                .unwrap()
                .split(',')
                .nth(4)
                .unwrap()
                .parse::<f64>()
                .unwrap()
        });
        assert!((cpu - gpu).abs() < if precision == "f32" { 1e-4 } else { 1e-2 }, "batch {batch}: {cpu} and {gpu}");
    }
}
