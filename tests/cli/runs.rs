use crate::support::*;
use std::time::Duration;

fn format_train_command(subdirectory: &str) -> String {
    format!(
        "train --data shapes {TINY} --epochs 6 --set train.batch_size=50 --set schedule.average=0.5 \
         --set train.hard_fraction=0.4 --set train.hard_start=0.4 --resume --run {subdirectory}"
    )
}

/// `metrics.csv` without its timing columns.
fn read_learning_curve(directory: &TestDirectory, run: &str) -> Vec<String> {
    let row = |line: &str| {
        line.split(',')
            .enumerate()
            .filter(|(column, _)| ![2, 8].contains(column))
            .map(|(_, cell)| cell)
            .collect::<Vec<_>>()
            .join(",")
    };
    directory.read_text(&format!("{run}/metrics.csv")).lines().map(row).collect()
}

#[track_caller]
fn assert_same_run(directory: &TestDirectory, a: &str, b: &str) {
    assert!(directory.read(&format!("{a}/model.safetensors")) == directory.read(&format!("{b}/model.safetensors")));
    assert_eq!(read_learning_curve(directory, a), read_learning_curve(directory, b));
}

#[test]
fn train_then_eval_then_predict_work_with_no_other_argument() {
    let directory = TestDirectory::new();
    directory
        .run_successfully(&format!("train --data shapes {SMALL}"))
        .assert_stderr_contains(&["Training on the CPU", "Synthetic", "epoch 3/3"])
        .assert_stdout_contains(&["synthetic test images", "Next: cifar predict"]);
    let scores =
        directory.run_successfully("eval --json").assert_stderr_contains(&["newest finished run"]).parse_json();
    assert!(get_number(&scores["accuracy_tta"]) > 0.9 && scores["images"] == 500, "{scores}");
    directory.save_image("images/a.png", generate_image(0, 0));
    directory.run_successfully("predict images").assert_stdout_contains(&[
        "a.png",
        "circle, cross, ring, square, triangle",
        "--data DIR",
    ]);
}

#[test]
fn a_run_killed_at_any_moment_resumes_to_the_same_bytes_on_any_thread_count() {
    assert_killed_run_resumes("");
}

#[test]
fn adamw_mixup_and_cutmix_resume_to_the_same_bytes_on_any_thread_count() {
    assert_killed_run_resumes("--set optimizer.kind=adamw --lr 0.02 --set augment.mixup=0.2 --set augment.cutmix=0.2");
}

fn assert_killed_run_resumes(options: &str) {
    let directory = TestDirectory::new();
    let format_train_command = |subdirectory| format!("{} {options}", format_train_command(subdirectory));
    directory.run_successfully(&format_train_command("reference"));
    let mut random = fastrand::Rng::with_seed(0);
    let mut kill_count = 0;
    while !directory.path("killed/summary.json").exists() {
        let mut child = directory
            .create_command(&format!("{} --threads {}", format_train_command("killed"), 1 + kill_count % 3))
            .spawn()
            .unwrap();
        std::thread::sleep(Duration::from_millis(random.u64(0..40) + 25 * kill_count));
        child.kill().unwrap();
        let output = CommandOutput::from(child.wait_with_output().unwrap());
        assert!(!output.stderr.contains("error"), "{}", output.stderr);
        kill_count += 1;
    }
    assert!(kill_count > 2);
    assert_same_run(&directory, "reference", "killed");
    assert_eq!(read_learning_curve(&directory, "killed").len(), 7);
    directory.run_successfully(&format_train_command("killed")).assert_stderr_contains(&["already finished"]);
}

#[cfg(unix)]
#[test]
fn a_signal_saves_a_checkpoint_and_the_lock_excludes_a_second_process() {
    let directory = TestDirectory::new();
    directory.run_successfully(&format_train_command("reference"));
    for name in ["INT", "TERM"] {
        let child = directory.create_command(&format_train_command(&format!("runs/{name}"))).spawn().unwrap();
        let signal = |name| directory.send_signal(&child, name);
        directory.wait_for_file(&format!("runs/{name}/report.html"));
        signal("STOP");
        directory
            .run(&format_train_command(&format!("runs/{name}")))
            .assert_exit_code(1)
            .assert_stderr_contains(&["in use by another"]);
        signal(name);
        signal("CONT");
        CommandOutput::from(child.wait_with_output().unwrap())
            .assert_exit_code(130)
            .assert_stderr_contains(&[&format!("cifar train --resume --run runs/{name}")]);
        directory.run(&format!("eval --run runs/{name}")).assert_exit_code(1).assert_stderr_contains(&["not finished"]);
        directory.run_successfully("train --resume").assert_stderr_contains(&["from step"]);
        assert_same_run(&directory, "reference", &format!("runs/{name}"));
    }
}

#[test]
fn a_corrupt_checkpoint_falls_back_to_the_previous_one() {
    let directory = TestDirectory::new();
    directory.run_successfully(&format_train_command("reference"));
    for file in ["config.toml", "metrics.csv", "checkpoint-previous.safetensors"] {
        directory.write(&format!("damaged/{file}"), directory.read(&format!("reference/{file}")));
    }
    directory.write("damaged/checkpoint.safetensors", &directory.read("reference/checkpoint.safetensors")[..9000]);
    directory.run_successfully(&format_train_command("damaged")).assert_stderr_contains(&[
        "checkpoint.safetensors",
        "Falling back",
        "from step 180 of 216",
    ]);
    assert_same_run(&directory, "reference", "damaged");
}

#[cfg(unix)]
#[test]
fn a_full_disk_is_a_clear_error_and_damages_nothing() {
    let directory = TestDirectory::new();
    directory.copy_fixture("run", &["config.toml", "checkpoint.safetensors"]);
    let before = directory.read("run/checkpoint.safetensors");
    // A limit on file size makes writes fail as a full disk does.
    let script = "trap '' XFSZ; ulimit -f 40; exec \"$0\" train --resume --run run --backend cpu";
    directory.run_in_shell(script).assert_exit_code(1).assert_stderr_contains(&["cannot write", "disk space"]);
    assert!(directory.read("run/checkpoint.safetensors") == before);
    directory.run_successfully("train --resume --run run");
}

#[test]
fn released_models_and_checkpoints_still_work() {
    let directory = TestDirectory::with_model();
    let recorded: serde_json::Value = serde_json::from_str(&directory.read_text("runs/fixture/summary.json")).unwrap();
    let assert_accuracy_matches = |scores: serde_json::Value| {
        assert!((get_number(&scores["accuracy_tta"]) - get_number(&recorded["accuracy_tta"])).abs() < 0.03, "{scores}")
    };
    assert_accuracy_matches(
        directory.run_successfully("eval --json --run runs/fixture/model.safetensors").parse_json(),
    );
    directory.copy_fixture("unfinished", &["config.toml", "checkpoint.safetensors"]);
    assert_accuracy_matches(
        directory
            .run_successfully("train --resume --run unfinished --json")
            .assert_stderr_contains(&["Resuming"])
            .parse_json(),
    );
}

#[test]
fn resuming_refuses_other_settings_and_changed_data_by_name() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["a", "b"], 30);
    directory.run_successfully(&format!("train --data set {TINY} --epochs 8 --run run"));
    directory
        .run("train --resume --run run --seed 4")
        .assert_exit_code(2)
        .assert_stderr_contains(&["seed = 4 conflicts"]);
    std::fs::remove_file(directory.path("run/summary.json")).unwrap();
    directory
        .run("train --resume --run run --set augment.shift=1")
        .assert_exit_code(2)
        .assert_stderr_contains(&["augment.shift"]);

    let config = directory.read_text("run/config.toml");
    directory.write("run/config.toml", config.replace("epochs = 8.0", "epochs = 9.0"));
    directory.run("train --resume --run run").assert_exit_code(2).assert_stderr_contains(&["train.epochs = 9.0"]);
    directory.write("run/config.toml", config);

    std::fs::rename(directory.path("set"), directory.path("moved")).unwrap();
    let original = directory.read("moved/a/3.png");
    directory.save_image("moved/a/3.png", generate_image(0, 99));
    directory
        .run("train --resume --run run --data moved")
        .assert_exit_code(2)
        .assert_stderr_contains(&["moved has changed"]);
    directory.write("moved/a/3.png", original);
    directory.run_successfully("train --resume --run run --data moved");
    directory.run_successfully("eval --run run");
}

#[test]
fn a_run_is_never_overwritten_and_its_config_repeats_it() {
    let directory = TestDirectory::new();
    directory.run_successfully(&format!("train --data shapes {TINY} --run first --seed 3"));
    directory.run("train --data shapes --run first").assert_exit_code(2).assert_stderr_contains(&["never overwritten"]);
    directory.run_successfully("train --config first/config.toml --run second");
    assert_same_run(&directory, "first", "second");
    assert!(
        directory
            .read_text("first/metrics.csv")
            .starts_with("epoch,step,seconds,lr,train_loss,train_accuracy,val_loss,val_accuracy,images_per_second\n")
    );
}

#[test]
fn unwritable_output_is_found_before_training() {
    let directory = TestDirectory::new();
    directory.write("file", "");
    let output = directory
        .run("train --data shapes --run file/run")
        .assert_exit_code(1)
        .assert_stderr_contains(&["cannot write"]);
    assert!(!output.stderr.contains("Training"));
}

#[test]
fn divergence_names_the_step_and_setting_and_keeps_a_checkpoint() {
    let directory = TestDirectory::new();
    directory
        .run(&format!("train --data shapes {TINY} --run run --set optimizer.head_lr=1e30"))
        .assert_exit_code(1)
        .assert_stderr_contains(&["diverged at step", "optimizer.head_lr"]);
    assert!(!directory.path("run/model.safetensors").exists());
    directory.run("train --resume --run run").assert_exit_code(1).assert_stderr_contains(&["Resuming", "diverged"]);
}

#[test]
fn a_run_at_chance_accuracy_fails() {
    let directory = TestDirectory::new();
    for (name, records) in [("data_batch_1.bin", 1200), ("test_batch.bin", 60)] {
        let mut batch = generate_batch(records, 1, 1, records as u64);
        batch.chunks_mut(3073).zip([0, 1, 2].iter().cycle()).for_each(|(record, &label)| record[0] = label);
        directory.write(&format!("noise/{name}"), batch);
    }
    let output = directory
        .run(&format!("train --data noise {TINY} --epochs 1 --set data.validation=600"))
        .assert_exit_code(1)
        .assert_stderr_contains(&["learned nothing"]);
    assert_eq!(output.stdout, "");
    directory.write("single/data_batch_1.bin", generate_batch(50, 1, 1, 0));
    directory.run("train --data single").assert_exit_code(1).assert_stderr_contains(&["a single class"]);
}

#[test]
fn newer_foreign_and_truncated_files_are_refused_by_name() {
    let directory = TestDirectory::with_model();
    let model = directory.read("runs/fixture/model.safetensors");
    let mut newer = model.clone();
    newer[model.windows(10).position(|window| window == br#"format\":1"#).unwrap() + 9] = b'9';
    let foreign = [&2u64.to_le_bytes()[..], b"{}"].concat();
    for (bytes, cause) in [(&newer[..], "newer"), (&foreign, "foreign"), (&model[..model.len() - 1], "truncated")] {
        directory.write("odd.safetensors", bytes);
        directory
            .run("eval --run odd.safetensors")
            .assert_exit_code(1)
            .assert_stderr_contains(&["odd.safetensors", cause]);
    }
    directory.run_successfully(&format!("eval --run {FIXTURE}/checkpoint.safetensors"));
}

#[test]
fn a_time_budget_stores_a_schedule_that_repeats_and_keeps_the_users_settings() {
    let directory = TestDirectory::new();
    let budgeted = format!("train --data shapes {TINY} --set train.batch_size=60 --time 5s --run timed --resume");
    let output = directory.run(&budgeted);
    let config = directory.read_text("timed/config.toml");
    assert!(config.contains("batch_size = 60") && config.contains("widths = [16, 16]") && !config.contains("auto"));
    // On a busy machine the budget may allow too few steps to learn; the repeat must agree either way.
    directory.run("train --config timed/config.toml --run again").assert_exit_code(output.code);
    assert_same_run(&directory, "timed", "again");
    directory.run(&budgeted).assert_stderr_contains(&["already finished"]);
}

#[test]
fn a_time_budget_shorter_than_one_step_is_rejected_before_any_file_is_written() {
    let directory = TestDirectory::new();
    let brief = format!("train --data shapes {TINY} --time 10ms --run timed");
    directory.run(&brief).assert_exit_code(2).assert_stderr_contains(&["no room to train", "Give a longer --time"]);
    assert!(!directory.path("timed").exists());
}

#[cfg(unix)]
#[test]
fn a_run_that_falls_behind_its_budget_revises_its_plan_and_still_repeats() {
    let directory = TestDirectory::new();
    let child = directory.create_command(&format!("train --data shapes {TINY} --time 6s --run timed")).spawn().unwrap();
    directory.wait_for_file("timed/report.html");
    directory.send_signal(&child, "STOP");
    let first = directory.read("timed/checkpoint.safetensors");
    std::thread::sleep(Duration::from_secs(2));
    directory.send_signal(&child, "CONT");
    let output = CommandOutput::from(child.wait_with_output().unwrap()).assert_stderr_contains(&["the plan is now"]);

    // From a checkpoint that predates the revision, as after a SIGKILL.
    directory.write("again/config.toml", directory.read("timed/config.toml"));
    directory.write("again/checkpoint.safetensors", first);
    directory.run("train --resume --run again").assert_exit_code(output.code).assert_stderr_contains(&["Resuming"]);
    assert_same_run(&directory, "timed", "again");
}

#[test]
fn a_released_run_that_trained_on_copies_of_its_test_images_resumes_with_a_warning() {
    let directory = TestDirectory::new();
    directory.copy_fixture("run", &["copies/config.toml", "copies/checkpoint.safetensors"]);
    // The fixture's data: 40 uniform images, each twice.
    let record = |index: u8| [vec![index % 2], vec![index % 2 * 150 + index % 40; 3072]].concat();
    directory.write("copies/data_batch_1.bin", (0..80).flat_map(record).collect::<Vec<_>>());
    let output = directory
        .run_successfully("train --resume --run run/copies --data copies --json")
        .assert_stderr_contains(&["score is too high", "Resuming"]);
    assert_eq!(output.parse_json()["train_images"], 62);
}
