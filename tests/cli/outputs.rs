//! Output options never lose a file.

use crate::support::*;

fn create_inputs() -> TestDirectory {
    let directory = TestDirectory::with_model();
    directory.create_class_directories("set", &["circle", "ring"], 2);
    directory
}

#[test]
fn no_output_replaces_a_model_an_input_or_a_file_of_a_run() {
    let directory = create_inputs();
    directory.write("model.bin", directory.read("runs/fixture/model.safetensors"));
    directory.write("set/ring/no-extension", directory.read("set/ring/0.png"));
    directory.write("batches/test_batch.bin", generate_batch(3, 3, 1, 0));
    let mut paths = vec![
        "model.bin",
        "set/ring/no-extension",
        "batches/test_batch.bin",
        "set/../runs/fixture/config.toml",
        "runs/fixture/summary.json",
    ];
    std::fs::hard_link(directory.path("runs/fixture/model.safetensors"), directory.path("hard.csv")).unwrap();
    paths.push("hard.csv");
    #[cfg(unix)]
    for (link, target) in
        [("model.csv", "runs/fixture/model.safetensors"), ("summary.csv", "runs/fixture/summary.json")]
    {
        std::os::unix::fs::symlink(target, directory.path(link)).unwrap();
        paths.push(link);
    }
    for command in ["predict set --output", "predict set --html", "eval --data set --predictions", "export --output"] {
        for path in &paths {
            let content = directory.read(path);
            directory
                .run(&format!("{command} {path}"))
                .assert_exit_code(2)
                .assert_stderr_contains(&["refusing to replace"]);
            assert!(directory.read(path) == content);
        }
        directory.run(&format!("{command} runs/fixture/checkpoint.safetensors")).assert_exit_code(2);
    }
    directory.write("own.tar.gz", create_archive("own", &generate_members()));
    directory
        .run("eval --data own.tar.gz --predictions ./own.tar.gz")
        .assert_exit_code(2)
        .assert_stderr_contains(&["an input"]);
    directory
        .run("predict set --output both --html set/../both")
        .assert_exit_code(2)
        .assert_stderr_contains(&["another output"]);
    assert!(!directory.path("both").exists());
    for _ in 0..2 {
        directory.run_successfully("export");
        directory.run_successfully("predict set --output runs/fixture/predictions.csv");
    }
    directory.run("predict set --output runs/fixture/model.onnx").assert_exit_code(2);
}

#[cfg(unix)]
#[test]
fn descriptors_are_appended_to_and_permissions_are_kept() {
    use std::os::unix::fs::PermissionsExt;
    let directory = create_inputs();
    for redirection in ["/dev/stdout >> log.csv", "/dev/fd/3 3>> log.csv", "/dev/stdout | cat >> log.csv"] {
        directory.write("log.csv", "earlier\n");
        directory
            .run_in_shell(&format!("\"$0\" predict set --backend cpu --format csv --output {redirection}"))
            .assert_exit_code(0);
        assert!(directory.read_text("log.csv").starts_with("earlier\npath,label"), "{redirection}");
    }
    std::fs::set_permissions(directory.path("log.csv"), PermissionsExt::from_mode(0o600)).unwrap();
    directory.run_successfully("predict set --output log.csv");
    assert_eq!(directory.path("log.csv").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_log_that_cannot_be_written_does_not_end_a_run() {
    let directory = TestDirectory::new();
    directory.copy_fixture("run", &["config.toml", "checkpoint.safetensors"]);
    ["metrics.csv", "report.html"]
        .iter()
        .for_each(|name| std::fs::create_dir(directory.path(&format!("run/{name}"))).unwrap());
    directory.run_successfully("train --resume --run run").assert_stderr_contains(&[
        "metrics.csv",
        "report.html",
        "continues",
    ]);
    assert!(directory.path("run/summary.json").exists());
}
