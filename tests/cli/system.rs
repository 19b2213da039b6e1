//! Signals, file systems and resource limits.
#![cfg(unix)]

use crate::support::*;
use std::process::Child;

fn list_partial_files(directory: &TestDirectory) -> Vec<String> {
    let names = directory.path("").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name.starts_with('.')).collect()
}

fn wait_for_exit(child: Child) -> CommandOutput {
    child.wait_with_output().unwrap().into()
}

#[test]
fn sighup_interrupts_training_except_under_nohup() {
    let directory = TestDirectory::new();
    for (launcher, exit_status) in [("nohup", 0), ("env", 130)] {
        let arguments = format!("train --data shapes {TINY} --epochs 6 --backend cpu --run {launcher}");
        let child = directory
            .create_isolated_command(launcher)
            .arg(env!("CARGO_BIN_EXE_cifar"))
            .args(arguments.split(' '))
            .spawn()
            .unwrap();
        directory.wait_for_file(&format!("{launcher}/report.html"));
        directory.send_signal(&child, "HUP");
        wait_for_exit(child).assert_exit_code(exit_status);
    }
}

#[test]
fn a_signal_interrupts_the_final_scoring() {
    let directory = TestDirectory::new();
    directory.write("set/data_batch_1.bin", generate_batch(100, 2, 1, 0));
    directory.write("set/test_batch.bin", generate_batch(2000, 2, 1, 1));
    for signal in ["INT", "TERM"] {
        let child =
            directory.create_command(&format!("train --data set {SMALL} --epochs 5 --run {signal}")).spawn().unwrap();
        directory.wait_for_file(&format!("{signal}/model.safetensors"));
        directory.send_signal(&child, signal);
        wait_for_exit(child).assert_exit_code(130).assert_stderr_contains(&["cifar train --resume"]);
        assert!(!directory.path(&format!("{signal}/summary.json")).exists());
    }
    directory.run_successfully("train --resume --run INT").assert_stderr_contains(&["from step 15 of 15"]);
}

#[test]
fn an_interrupted_predict_leaves_no_partial_file() {
    let directory = TestDirectory::with_model();
    directory.save_image("a.png", generate_image(0, 0));
    // Opening a FIFO that has no reader blocks, after the first output has begun.
    directory.run_in_shell("mkfifo gallery").assert_exit_code(0);
    let child = directory.create_command("predict a.png --output out.csv --html gallery").spawn().unwrap();
    wait_until(|| !list_partial_files(&directory).is_empty());
    directory.send_signal(&child, "INT");
    wait_for_exit(child).assert_exit_code(130);
    assert!(list_partial_files(&directory).is_empty() && !directory.path("out.csv").exists());
}

#[cfg(target_os = "linux")]
mod linux {
    use super::*;
    use std::io::Read;
    use std::os::unix::ffi::OsStrExt;

    /// Runs `cifar ARGUMENTS` with the libc functions in `c_source` replaced.
    fn run_with_mock(directory: &TestDirectory, c_source: &str, arguments: &str) -> CommandOutput {
        directory.write("mock.c", c_source);
        directory.run_in_shell("cc -shared -fPIC -o mock.so mock.c").assert_exit_code(0);
        directory.create_command(arguments).env("LD_PRELOAD", directory.path("mock.so")).output().unwrap().into()
    }

    #[test]
    fn a_file_system_without_locks_can_train() {
        let directory = TestDirectory::new();
        let c_source = "#include <errno.h>\nint flock(int fd, int operation) { errno = ENOSYS; return -1; }";
        directory.write("data/cifar-100-binary.tar.gz", create_archive("own", &generate_members()));
        run_with_mock(&directory, c_source, &format!("train --data cifar100 {TINY} --epochs 8"))
            .assert_exit_code(0)
            .assert_stderr_contains(&["cannot lock"]);
    }

    #[test]
    fn the_memory_limit_of_a_nested_cgroup_is_used() {
        let directory = TestDirectory::new();
        directory.write("cgroup", "0::/job\n");
        directory.write("groups/cgroup.controllers", "memory\n");
        directory
            .write("mountinfo", format!("1 0 0:1 / {} rw - cgroup2 cgroup2 rw\n", directory.path("groups").display()));
        for (name, content) in [("max", "300000000"), ("current", "0"), ("stat", "anon 0\nfile 0")] {
            directory.write(&format!("groups/job/memory.{name}"), format!("{content}\n"));
        }
        let c_source = r#"
            #include <string.h>
            int openat(int directory, const char *path, int flags, ...);
            int open64(const char *path, int flags, int mode) {
                const char *name = strrchr(path, '/');
                int is_mocked = !strncmp(path, "/proc/", 6) && (!strcmp(name, "/cgroup") || !strcmp(name, "/mountinfo"));
                return openat(-100 /* AT_FDCWD */, is_mocked ? name + 1 : path, flags, mode);
            }"#;
        run_with_mock(&directory, c_source, "train --data shapes --set data.size=256 --set data.validation=9999")
            .assert_exit_code(2)
            .assert_stderr_contains(&["may use 0.3 GB"]);
    }

    #[test]
    fn a_working_directory_whose_name_is_not_utf8_works() {
        let directory = TestDirectory::new();
        directory.create_class_directories("work/set", &["a", "b"], 40);
        let subdirectory = directory.path("").join(std::ffi::OsStr::from_bytes(b"caf\xe9"));
        std::fs::rename(directory.path("work"), &subdirectory).unwrap();
        for arguments in [&format!("train --data set {TINY} --epochs 10"), "eval"] {
            CommandOutput::from(directory.create_command(arguments).current_dir(&subdirectory).output().unwrap())
                .assert_exit_code(0);
        }
    }

    /// The number after `key` in a file of `/proc`.
    fn parse_counter(text: &str, key: &str) -> f64 {
        text.split(key).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    #[test]
    fn bytes_written_are_linear_in_the_epoch_count() {
        let directory = TestDirectory::new();
        directory.create_class_directories("set", &["a", "b"], 8);
        let [short_run, long_run] = [200, 800].map(|epoch_count| {
            let settings =
                format!("--set model.widths=[4] --set data.size=6 --epochs {epoch_count} --run {epoch_count}");
            // A shell's counters include its finished children.
            let output = directory
                .run_in_shell(&format!("\"$0\" train -q --backend cpu --data set {settings}; cat /proc/$$/io; true"));
            assert_eq!(directory.read_text(&format!("{epoch_count}/metrics.csv")).lines().count(), epoch_count + 1);
            parse_counter(&output.stdout, "wchar:")
        });
        // Linear growth gives 4, and quadratic growth 16.
        assert!(long_run < 8.0 * short_run, "{short_run} and {long_run} bytes");
    }

    #[test]
    fn eval_on_3000_classes_needs_no_dense_matrix() {
        let directory = TestDirectory::new();
        for index in 0..3300 {
            let mut random = fastrand::Rng::with_seed(index);
            directory.save_image(
                &format!("set/{}/{index}.png", index % 3000),
                image::GrayImage::from_fn(4, 4, |_, _| [random.u8(..)].into()),
            );
        }
        directory.train_briefly("--data set --run run");
        for format_option in ["", "--json"] {
            let mut child = directory.create_command(&format!("eval --run run -q {format_option}")).spawn().unwrap();
            // The output exceeds the pipe's capacity, so the process outlives its first byte.
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
            wait_for_exit(child).assert_exit_code(0);
            assert!(parse_counter(&status, "VmHWM:") < 200_000.0, "{status}");
        }
    }
}
