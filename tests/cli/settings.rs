use crate::support::*;
use std::collections::BTreeSet;

#[test]
fn every_preset_prints_as_a_commented_file_that_means_the_same() {
    let directory = TestDirectory::new();
    for preset in ["default", "fast", "best", "resnet20", "resnet18", "finetune"] {
        let text =
            directory.run_successfully(&format!("config {preset}")).assert_stdout_contains(&["# Largest shift"]).stdout;
        let printed: toml::Table = text.parse().unwrap();
        let source: toml::Table = std::fs::read_to_string(format!("configs/{preset}.toml")).unwrap().parse().unwrap();
        for (section, values) in source.iter().filter_map(|(name, value)| Some((name, value.as_table()?))) {
            values.iter().for_each(|(key, value)| assert_eq!(&printed[section][key], value));
        }
    }
    directory.run("config quick").assert_exit_code(2).assert_stderr_contains(&["default, fast, best, resnet20"]);
}

#[test]
fn files_saved_on_windows_work_and_flags_override_them() {
    let directory = TestDirectory::new();
    let text = "\u{feff}# café\r\nseed = 5\r\n[model]\r\nwidths = [16, 16]\r\n[data]\r\nsize = 12\r\nsplit_seed = 1\r\nsource = 'shapes'\r\n";
    directory.write("utf8", text);
    directory.write("utf16", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    for file in ["utf8", "utf16"] {
        directory.run_successfully(&format!(
            "train --config {file} --set seed=6 --set data.split_seed=2 --seed 7 --run {file}-run"
        ));
        let config = directory.read_text(&format!("{file}-run/config.toml"));
        assert!(
            ["seed = 7", "split_seed = 2", "size = 12"]
                .iter()
                .all(|line| config.lines().any(|written| written == *line)),
            "{config}"
        );
    }
}

#[test]
fn mistakes_name_the_key_the_line_and_the_remedy() {
    let directory = TestDirectory::new();
    for (text, phrases) in [
        ("seed = 1\n[train]\nepoch = 3", ["line 3", "`train.epoch`", "`train.epochs`"]),
        ("batch_size = 3", ["line 1", "`batch_size`", "`train.batch_size`"]),
        ("\n[train]\nbatch_size = 0", ["line 3", "train.batch_size", "at least 1"]),
        ("[train]\nbatch_size = 'big'", ["line 2", "train.batch_size", "\"auto\""]),
        ("[model]\nactivation = 'tanh'", ["line 2", "model.activation", "`silu`"]),
        ("[model]\nwidths = [8, -8]", ["line 2", "model.widths", "-8"]),
        ("[optimizer]\nhead_lr = nan", ["line 2", "optimizer.head_lr", "finite"]),
        ("[train\n", ["mine.toml", "not valid TOML", "line 1"]),
    ] {
        directory.write("mine.toml", text);
        directory.run("train --config mine.toml").assert_exit_code(2).assert_stderr_contains(&phrases);
    }
    directory.run("train --set train.epochs").assert_exit_code(2).assert_stderr_contains(&["KEY=VALUE"]);
    directory.run("train --epochs -1").assert_exit_code(2).assert_stderr_contains(&["train.epochs"]);
    assert!(!directory.path("runs").exists());
}

#[test]
fn only_a_near_match_is_suggested() {
    let directory = TestDirectory::new();
    for (key, suggestion) in [
        ("train.batchsize", Some("train.batch_size")),
        ("train.batch", Some("train.batch_size")),
        ("optimiser.momentum", Some("optimizer.momentum")),
        ("augment.mix_up", Some("augment.mixup")),
        ("model.dropout", None),
        ("augment.rotate", None),
        ("optimizer.clip", None),
    ] {
        let stderr = directory.run(&format!("train --set {key}=1")).assert_exit_code(2).stderr;
        assert_eq!(stderr.split("Did you mean `").nth(1).and_then(|rest| rest.split('`').next()), suggestion);
    }
}

#[test]
fn a_setting_without_effect_is_reported_unless_it_was_copied_from_a_run_or_a_preset() {
    let directory = TestDirectory::new();
    directory.write("mine.toml", "[schedule]\ngamma = 0.5");
    directory.write("printed.toml", directory.run_successfully("config").stdout);
    let train = |options: &str| directory.run(&format!("train --data shapes {TINY} --epochs 0.1 {options}"));
    train("--config mine.toml --set optimizer.filter_lr=0.001 --run first").assert_stderr_contains(&[
        "mine.toml, line 2: schedule.gamma = 0.5 has no effect, because schedule.decay = \"linear\"",
        "optimizer.filter_lr = 0.001 has no effect, because optimizer.kind = \"muon\"",
    ]);
    for options in [
        "--config first/config.toml",
        "--config first/config.toml --set optimizer.kind=adamw --lr 0.01",
        "--config printed.toml",
        "--config fast --set optimizer.kind=sgd",
    ] {
        let stderr = train(options).assert_stderr_contains(&["Plan:"]).stderr;
        assert!(!stderr.contains("no effect"), "{options}: {stderr}");
    }
}

#[test]
fn a_model_or_batch_too_large_for_memory_is_refused() {
    let directory = TestDirectory::new();
    directory
        .run("train --data shapes --set model.widths=[60000,60000,60000]")
        .assert_exit_code(2)
        .assert_stderr_contains(&["model.widths", "GB of memory"]);
    directory
        .run("bench --set train.batch_size=2000000000")
        .assert_exit_code(2)
        .assert_stderr_contains(&["train.batch_size", "GB of memory"]);
}

#[test]
fn every_setting_changes_the_weights() {
    let directory = TestDirectory::new();
    directory.write("indices.txt", (0..1000).map(|index| format!("{index}\n")).collect::<String>());
    directory.create_class_directories("colours", &["a", "b"], 200);
    directory.write(
        "labels.csv",
        (0..1000).fold("index,label\n".into(), |text: String, index| format!("{text}{index},0\n")),
    );
    for index in 0..400 {
        let image = image::imageops::crop_imm(&generate_image(index % 2, index as u64), 0, 0, 32, 20).to_image();
        directory.save_image(&format!("wide/{}/{index}.png", index % 2), image);
    }
    let init = format!("model.init={FIXTURE} model.widths=[8,16,16] data.size=32");
    // A change's first assignment is the one under test; any others only make it possible.
    let changes = format!(
        "seed=0; seed=1; data.source=colours; data.size=13; data.validation=100; data.split_seed=1; data.fraction=0.2; \
         data.labels=labels.csv; data.source=wide; data.resize=crop data.source=wide; \
         data.filter=bicubic data.source=wide; data.filter=bilinear data.source=wide; \
         data.indices=indices.txt; model.widths=[16,17]; model.depth=3; model.residual=true model.depth=3; \
         model.activation=gelu; model.activation=relu; model.whitening=false; {init}; train.epochs=2.5; \
         train.batch_size=20; train.hard_fraction=0.5; train.hard_start=0.6 train.hard_fraction=0.5; \
         train.scales=[0.5]; train.label_smoothing=0; train.norm_momentum=0.9; optimizer.kind=sgd; \
         optimizer.filter_lr=0.003 optimizer.kind=sgd; optimizer.muon_lr=0.01; optimizer.muon_momentum=0; \
         optimizer.newton_schulz_steps=1; optimizer.bias_lr=0; optimizer.head_lr=0.1; optimizer.momentum=0; \
         optimizer.weight_decay=0; optimizer.stem_bias_share=1; schedule.decay=cosine; schedule.decay=constant; \
         schedule.warmup=0.3; schedule.floor=0.5; schedule.average=0.5; schedule.revisions=[[0.5,2.0]]; \
         augment.shift=0; augment.mirror=off; augment.mirror=random; augment.brightness=0.1; augment.contrast=0.1; \
         augment.cutout=5; augment.padding=zero; model.architecture=resnet20 model.widths=auto; optimizer.nesterov=false; \
         optimizer.kind=classic_sgd; optimizer.lr=0.2 optimizer.kind=classic_sgd; \
         optimizer.l2_penalty=0 optimizer.kind=classic_sgd; schedule.decay=step; \
         schedule.milestones=[0.3] schedule.decay=step; schedule.gamma=0.5 schedule.decay=step; \
         optimizer.kind=adamw; optimizer.adamw_lr=0.01 optimizer.kind=adamw; augment.mixup=1; augment.cutmix=1; \
         optimizer.adamw_betas=[0.5,0.9] optimizer.kind=adamw; optimizer.adamw_epsilon=0.1 optimizer.kind=adamw; \
         optimizer.adamw_weight_decay=1 optimizer.kind=adamw; optimizer.head_lr_ratio=2 optimizer.kind=adamw; \
         data.crop_fraction=0.8; data.stored_size=8; train.freeze=units.0; train.freeze_statistics=true; augment.crop_area=0.5; \
         train.class_balance=1 data.source=colours"
    );
    let mut heads = BTreeSet::new();
    for (number, change) in changes.split("; ").enumerate() {
        let sets = change.replace(' ', " --set ");
        directory.run(&format!("train {TINY} --set data.source=shapes --set data.fraction=0.1 --set train.epochs=2 --run {number} --set {sets}"));
        let model = directory.read(&format!("{number}/model.safetensors"));
        let tensors = safetensors::SafeTensors::deserialize(&model).unwrap();
        let learned = ["head", "units.0.mean"].map(|name| tensors.tensor(name).ok().map(|view| view.data().to_vec()));
        assert!(heads.insert(learned), "{change} changed nothing");
    }
    let printed: toml::Table = directory.run_successfully("config").stdout.parse().unwrap();
    for (section, values) in printed.iter().filter_map(|(name, value)| Some((name, value.as_table()?))) {
        // The GPU tests cover its precision, the next test the threshold, and `research` and `finetune` the others.
        let untested = values.keys().find(|key| {
            !changes.contains(&format!("; {section}.{key}="))
                && !["gpu_precision", "tta_threshold", "layers", "save_every", "stem", "fit_head"]
                    .contains(&key.as_str())
        });
        assert_eq!(untested, None);
    }
}

#[test]
fn the_tta_threshold_decides_whether_eval_takes_more_views() {
    let directory = TestDirectory::new();
    for (threshold, is_augmented) in [(0, false), (1, true)] {
        let settings = format!("--set data.fraction=0.1 --set train.tta_threshold={threshold}");
        directory.run(&format!("train --data shapes {TINY} {settings} --epochs 2 --run {threshold}"));
        let [single, tta] = ["--no-tta", ""].map(|option| {
            let model = format!("{threshold}/model.safetensors");
            directory.run_successfully(&format!("eval --run {model} --predictions logits.csv {option}"));
            directory.read_text("logits.csv")
        });
        assert_eq!(single != tta, is_augmented, "threshold {threshold}");
    }
}

#[test]
fn bench_reports_the_kernel_family_that_is_forced() {
    let directory = TestDirectory::new();
    let bench = |family| {
        CommandOutput::from(
            directory
                .create_command(&format!("bench {TINY} --set train.batch_size=8 --json"))
                .env("CIFAR_KERNELS", family)
                .output()
                .unwrap(),
        )
    };
    let report = bench("portable").assert_exit_code(0).parse_json();
    assert_eq!((&report["backend"], &report["kernels"]), (&"ndarray".into(), &"portable".into()));
    assert!(
        get_number(&report["train_images_per_second"]) > 0.0 && get_number(&report["infer_images_per_second"]) > 0.0
    );
    bench("mmx").assert_exit_code(2).assert_stderr_contains(&["CIFAR_KERNELS", "portable"]);
}

#[test]
fn every_command_has_an_example_and_completes() {
    let directory = TestDirectory::new();
    for command in
        ["train", "eval", "predict", "download", "devices", "bench", "export", "compare", "config", "completions"]
    {
        directory
            .run_successfully(&format!("help {command}"))
            .assert_stdout_contains(&[&format!("\n  cifar {command}")]);
    }
    directory.run_successfully("completions zsh").assert_stdout_contains(&["--no-tta"]);
}
