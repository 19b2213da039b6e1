//! `--seeds` groups, and data that moves.

use crate::support::*;
use std::fs;

fn create_group_data() -> (TestDirectory, String) {
    let directory = TestDirectory::new();
    directory.create_class_directories("set", &["a", "b"], 40);
    (directory, format!("train --data set {TINY} --epochs 10 --seeds 1..3 --run runs/group"))
}

fn list_finished_seeds(directory: &TestDirectory) -> Vec<u64> {
    (0..5).filter(|seed| directory.path(&format!("runs/group/seed-{seed}/summary.json")).exists()).collect()
}

#[test]
fn a_failed_seed_does_not_block_the_others() {
    let (directory, command) = create_group_data();
    // Both classes get one colour, and enough held-out images that a random network cannot beat chance by luck.
    for index in 0..1000 {
        let path = format!("set/{}/{}.png", ["a", "b"][index % 2], index / 2);
        directory.save_image(&path, generate_image(0, index as u64));
    }
    let frozen = "--set optimizer.head_lr=0 --set optimizer.muon_lr=0 --set optimizer.bias_lr=0";
    directory
        .run(&format!("{command} {frozen}"))
        .assert_exit_code(1)
        .assert_stderr_contains(&["seed 1: the model learned nothing"]);
    assert_eq!(list_finished_seeds(&directory), [1, 2, 3]);
    fs::remove_dir_all(directory.path("runs/group/seed-3")).unwrap();
    directory.run(&format!("{command} --resume")).assert_exit_code(1);
    assert_eq!(list_finished_seeds(&directory), [1, 2, 3]);
    directory
        .run(&format!("{} --set optimizer.head_lr=1e30", command.replace("group", "diverged")))
        .assert_exit_code(1)
        .assert_stderr_contains(&["seed 3: training diverged", "[1, 2, 3] failed"]);
}

#[test]
fn a_group_resumes_without_seeds_and_follows_moved_data() {
    let (directory, command) = create_group_data();
    directory.run_successfully(&command);
    let expected_model = directory.read("runs/group/seed-3/model.safetensors");
    fs::rename(directory.path("set"), directory.path("moved")).unwrap();
    for options in ["--run runs/group --data moved", ""] {
        fs::remove_file(directory.path("runs/group/seed-2/summary.json")).unwrap();
        fs::remove_dir_all(directory.path("runs/group/seed-3")).unwrap();
        directory.run_successfully(&format!("train --resume {options}"));
        assert_eq!(list_finished_seeds(&directory), [1, 2, 3]);
        assert!(directory.read("runs/group/seed-3/model.safetensors") == expected_model);
    }
    (1..=3).for_each(|seed| drop(directory.run_successfully(&format!("eval --run runs/group/seed-{seed}"))));
    assert!(!directory.path("runs/group/config.toml").exists());

    directory.create_class_directories("other", &["a", "b"], 40);
    directory
        .run("train --resume --run runs/group --data other")
        .assert_exit_code(2)
        .assert_stderr_contains(&["has changed"]);
    assert!(directory.read_text("runs/group/seed-1/config.toml").contains("moved"));
}

#[test]
fn a_closed_pipe_does_not_stop_a_group() {
    let (directory, command) = create_group_data();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    CommandOutput::from(directory.create_command(&command).stdout(writer).output().unwrap()).assert_exit_code(0);
    assert_eq!(list_finished_seeds(&directory), [1, 2, 3]);
}
