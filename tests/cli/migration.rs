//! A run that version 0.2.0 stored, on a directory of images, keeps its settings and splits.

use crate::support::*;
use std::fs;

/// The indices that version 0.2.0 held out for the test split.
const TEST_INDICES: [usize; 13] = [0, 1, 4, 9, 22, 24, 25, 44, 55, 59, 72, 73, 78];

/// Writes the fixture's data, and then `files` of its run into `run`.
fn restore_run(files: [&str; 3]) -> TestDirectory {
    let directory = TestDirectory::new();
    for (label, index) in (0..2).flat_map(|label| (0..41).map(move |index| (label, index))) {
        let get_value =
            |x, y| (x * (index + 3) + y * (2 * index + 7) + x * y * (index % 5 + 1)) * 37 % 100 + label * 120;
        let subdirectory = format!("photos/{}{}", ["a", "b"][label as usize], if index == 40 { "/@eaDir" } else { "" });
        directory.save_image(
            &format!("{subdirectory}/{index}.png"),
            image::GrayImage::from_fn(8, 8, |x, y| [get_value(x, y) as u8].into()),
        );
    }
    for file in files {
        directory.write(&format!("run/{file}"), fs::read(format!("{FIXTURE}/directories/{file}")).unwrap());
    }
    directory
}

fn list_test_indices(directory: &TestDirectory, run: &str) -> Vec<usize> {
    directory.run_successfully(&format!("eval --run {run} --predictions test.csv"));
    directory
        .read_text("test.csv")
        .lines()
        .skip(1)
        .map(|line| line.split(',').next().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn a_format_1_run_resumes_and_repeats_with_its_own_splits_and_tta() {
    let directory = restore_run(["config.toml", "checkpoint.safetensors", "model.safetensors"]);
    directory.run_successfully("train --resume --run run").assert_stderr_contains(&["from step 22 of 24"]);
    directory.run_successfully("train --config run/config.toml --run repeat");
    directory.run_successfully("train --config repeat/config.toml --run second-repeat");
    for run in ["run", "repeat", "second-repeat"] {
        assert_eq!(list_test_indices(&directory, run), TEST_INDICES);
    }
    directory.run("train --data photos --init run --epochs 1 --run new");
    for (run, threshold) in [("run", "1.0"), ("repeat", "1.0"), ("new", "0.85")] {
        let model = directory.read(&format!("{run}/model.safetensors"));
        assert!(String::from_utf8_lossy(&model).contains(&format!(r#"tta_threshold\":{threshold}"#)), "{run}");
    }
}

#[test]
fn a_format_1_model_is_scored_compared_and_fine_tuned_on_unseen_images() {
    let directory = restore_run(["config.toml", "model.safetensors", "summary.json"]);
    assert_eq!(list_test_indices(&directory, "run"), TEST_INDICES);
    directory.run_successfully("train --config run/config.toml --seed 1 --run repeat");
    assert_eq!(directory.run_successfully("compare run repeat --format jsonl").parse_json()["runs"], 2);

    let trained = directory.list_scored_files("--run run --split train");
    let added_file = "photos/a/0-new.png";
    directory.save_image(added_file, generate_image(0, 0));
    let tomorrow = std::time::SystemTime::now() + std::time::Duration::from_secs(86_400);
    fs::File::options().write(true).open(directory.path(added_file)).unwrap().set_modified(tomorrow).unwrap();
    directory
        .run_successfully("train --data photos --init run --epochs 5 --run tuned")
        .assert_stdout_contains(&["unseen test images"]);
    for arguments in ["--run tuned", "--run run --data photos"] {
        assert!(directory.list_scored_files(arguments).is_disjoint(&trained));
    }

    // Once an original image is gone, the old splits cannot be computed.
    fs::remove_file(directory.path("photos/a/5.png")).unwrap();
    let output = directory
        .run_successfully("train --data photos --init run --epochs 5")
        .assert_stdout_contains(&["may have been trained on"]);
    assert!(!output.stdout.contains("unseen"));
}
