//! The forms and layouts that data sets come in.

use crate::drawings::draw_shape;
use crate::support::*;
use serde_json::json;

const FORMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/forms");

impl TestDirectory {
    /// Writes `DIRECTORY/1.png` and so on, whose colours alternate.
    fn create_unlabelled_images(&self, directory: &str, image_count: usize) {
        let seed = directory.bytes().map(u64::from).sum::<u64>() << 20;
        for number in 1..=image_count {
            self.save_image(&format!("{directory}/{number}.png"), generate_image(number % 2, seed + number as u64));
        }
    }

    /// Writes `count` images of each class under each of `directories`.
    fn create_splits(&self, directories: &[(&str, usize)]) {
        directories.iter().for_each(|(path, count)| self.create_class_directories(path, &["a", "b"], *count));
    }

    fn copy_form(&self, name: &str) {
        self.write(name, std::fs::read(format!("{FORMS}/{name}")).unwrap());
    }
}

fn format_table(header: &str, row_count: usize, format_row: impl Fn(usize, &str) -> String) -> String {
    (1..=row_count)
        .fold(header.into(), |text, number| format!("{text}\n{}", format_row(number, ["even", "odd"][number % 2])))
}

#[test]
fn every_form_gives_the_same_logits_and_unnamed_labels_follow_the_model() {
    let directory = TestDirectory::new();
    let forms =
        ["keras.npz", "python2-cifar100.tar.gz", "kaggle.zip", "hugging-face/data/test-0.parquet", "images.npy"];
    forms.into_iter().chain(["labels.npy", "data_batch_5"]).for_each(|name| directory.copy_form(name));
    directory.create_class_directories("set", &["Ant", "Bee", "Cat"], 20);
    directory.train_briefly("--data set");
    let outputs = forms.map(|form| {
        let labels = if form == "images.npy" { "--labels labels.npy" } else { "" };
        let output = directory.run_successfully(&format!("eval --data {form} {labels} --predictions logits.csv"));
        assert_eq!(output.stderr.contains("follow the model's class order: 0 is Ant"), !labels.is_empty());
        Vec::from_iter(
            directory.read_text("logits.csv").lines().map(|line| line.rsplit_once(',').unwrap().0.to_owned()),
        )
    });
    assert!(outputs[0].len() == 4 && outputs.iter().all(|output| *output == outputs[0]), "{outputs:?}");
    directory.run("eval --data images.npy").assert_exit_code(2).assert_stderr_contains(&["--labels"]);

    directory.write("test_batch.bin", generate_batch(6, 3, 1, 0));
    let scores = directory.run_successfully("eval --data test_batch.bin --json").parse_json();
    assert_eq!(scores["images"], 6);
    directory.write("test_batch.bin", generate_batch(6, 4, 1, 0));
    directory.run("eval --data test_batch.bin").assert_exit_code(1).assert_stderr_contains(&["label 3", "0 to 2"]);
}

#[test]
fn split_directories_are_found_by_their_words_and_through_wrappers() {
    for [train, test] in [
        ["Training", "Testing"],
        ["archive/v2/train_set", "archive/v2/TestSet"],
        ["seg_train/seg_train", "seg_test/seg_test"],
        ["dogs_train/images", "dogs_test/images"],
    ] {
        let directory = TestDirectory::new();
        directory.create_splits(&[(&format!("set/{train}"), 12), (&format!("set/{test}"), 3)]);
        assert_eq!(directory.train_briefly("--data set")["test_images"], 6, "{train}");
        assert_eq!(directory.run_successfully("eval --json").parse_json()["classes"], json!(["a", "b"]));
    }
}

#[test]
fn splits_are_never_taken_for_classes() {
    let directory = TestDirectory::new();
    ["flat/train", "flat/test1", "pool/train", "pool/unlabeled"]
        .iter()
        .for_each(|path| directory.create_unlabelled_images(path, 12));
    directory.create_splits(&[("nested/colour/train", 3), ("nested/colour/test", 3), ("nested/grey/train", 3)]);
    directory.create_splits(&[("twice/train", 3), ("twice/val", 3), ("twice/validation", 3)]);
    directory.create_splits(&[("one/dogs_train", 3), ("one/holdout", 3)]);
    for (source, phrases) in [
        ("flat", ["no class directories", "test1/ (12 images)"]),
        ("pool", ["no class directories", "unlabeled/ (12 images)"]),
        ("nested", ["has splits of its own", "grey/ (6 images)"]),
        ("twice", ["could be the same split", "validation/ (6 images)"]),
        ("one", ["could be a split or a class", "holdout/ (6 images)"]),
    ] {
        directory.run(&format!("train --data {source}")).assert_exit_code(1).assert_stderr_contains(&phrases);
    }
    directory.create_class_directories("objects", &["bullet_train", "invalid", "test_tube", "valid"], 6);
    directory
        .run_successfully("download --data objects")
        .assert_stderr_contains(&["bullet_train 6, invalid 6, test_tube 6, valid 6"]);
}

#[test]
fn unlabelled_and_unrelated_splits_are_skipped_and_spellings_are_unified() {
    let directory = TestDirectory::new();
    directory.create_class_directories("set/train", &["Cat", "caf\u{e9}"], 12);
    directory.create_unlabelled_images("set/val/images", 5);
    directory.create_unlabelled_images("set/test/unknown", 5);
    let phrases = ["images has no labels", "test split of set shares no class", "class: Cat 12, caf\u{e9} 12."];
    directory.run_successfully("download --data set").assert_stderr_contains(&phrases);
    std::fs::remove_dir_all(directory.path("set/test")).unwrap();
    directory.create_class_directories("set/test", &["cat", "cafe\u{301}"], 2);
    directory.run_successfully("download --data set").assert_stderr_contains(&["class: Cat 14, caf\u{e9} 14."]);
}

#[test]
fn label_tables_are_found_beside_images_or_named() {
    let directory = TestDirectory::new();
    directory.create_unlabelled_images("set/train", 40);
    directory.create_unlabelled_images("set/test", 10);
    directory.write("set/trainLabels.csv", format_table("id,label", 41, |number, label| format!("{number},{label}")));
    directory.write("set/sampleSubmission.csv", format_table("id,label", 10, |number, _| format!("{number},odd")));
    let output = directory.run_successfully(&format!("train --data set {TINY} --epochs 10 --json"));
    let phrases = ["even 20, odd 20", "test has no labels", "1 rows of", "`41`, in line 42"];
    assert_eq!(output.assert_stderr_contains(&phrases).parse_json()["accuracy_tta"], 1.0);

    directory.write("set/test.csv", format_table("breed;file", 10, |number, label| format!("{label};{number}.png")));
    let scores = directory.run_successfully("eval --data set --json").parse_json();
    assert_eq!(scores["confusion"], json!([[5, 0], [0, 5]]));

    let output = directory.run("eval --data set --predictions set/test.csv");
    output.assert_exit_code(2).assert_stderr_contains(&["a data set's file"]);

    directory.write("wide.csv", format_table("file,colour,shape", 9, |number, label| format!("{number},{label},disc")));
    directory.write("twice.csv", "id,label\n1,odd\n2,even\n1,even");
    directory.write("blank.csv", "id,source,class\n1,web,\n2,scan,");
    directory.write("other.csv", "id,label\nx,odd");
    for (table, phrase) in [
        ("wide", "`file`, `colour`, `shape`"),
        ("twice", "line 4"),
        ("blank", "no column of labels"),
        ("other", "names an image"),
    ] {
        let output = directory.run(&format!("train --data set/train --labels {table}.csv"));
        output.assert_exit_code(1).assert_stderr_contains(&[phrase]);
    }

    directory.create_splits(&[("parts", 10)]);
    let format_row =
        |number: usize, label: &str| format!("{}/{}.png,{label}", ["a", "b"][number / 10 % 2], number % 10);
    directory.write("parts/metadata.csv", format_table("path,label", 20, format_row));
    directory.run("train --data parts").assert_exit_code(1).assert_stderr_contains(&["different classes", "--labels"]);
    directory.run_successfully("download --data parts/metadata.csv").assert_stderr_contains(&["even 10, odd 10"]);
}

#[test]
fn labels_replace_a_built_in_sets_training_labels_by_index() {
    let directory = TestDirectory::new();
    directory.write("labels.csv", "index,label\n0,ring\n1,4\n");
    directory.train_briefly("--data shapes --labels labels.csv --set data.validation=0 --run run");
    directory.run_successfully("eval --run run --split train --no-tta --predictions train.csv");
    let text = directory.read_text("train.csv");
    assert_eq!(Vec::from_iter(text.lines().skip(1).take(4).map(|line| &line[..3])), ["0,2", "1,4", "2,2", "3,3"]);
    for (table, phrase) in [("index,label\n2000,ring", "from 0 to 1999"), ("index,label\n1,star", "`star`")] {
        directory.write("labels.csv", table);
        directory.run("train --data shapes --labels labels.csv").assert_exit_code(1).assert_stderr_contains(&[phrase]);
    }
}

#[test]
fn unsupported_files_and_oversized_members_are_named() {
    let directory = TestDirectory::new();
    directory.create_splits(&[("set", 3)]);
    (0..3).for_each(|index| directory.write(&format!("set/a/{index}.heic"), b"\0\0\0\x18ftypheic\0\0\0\0"));
    let output =
        directory.run("download --data set").assert_exit_code(3).assert_stderr_contains(&["3 images, such as"]);
    assert!(output.stderr.matches("HEIC").count() == 1 && !output.stderr.contains("damaged"));
    directory.write("set.7z", b"7z\xbc\xaf\x27\x1c");
    directory.run("train --data set.7z").assert_exit_code(1).assert_stderr_contains(&["not a supported kind"]);

    let mut header = tar::Header::new_ustar();
    header.set_path("a/large.png").unwrap();
    header.set_size(5 << 30);
    header.set_cksum();
    directory.write("large.tar", header.as_bytes());
    directory.run("train --data large.tar").assert_exit_code(1).assert_stderr_contains(&["limit of 4 GiB"]);
}

#[test]
fn narrow_16_bit_images_and_white_shapes_keep_their_contrast() {
    let directory = TestDirectory::with_model();
    for index in 0..120 {
        let class = ["bar", "disc"][index % 2];
        let shape = draw_shape(index as u64, |x, y| if class == "disc" { x.hypot(y) < 1.0 } else { y.abs() < 0.2 });
        let get_count = |x, y| image::Luma([51_400 + u16::from(shape[(x, y)][0] / 5) + index as u16 / 4]);
        directory.save_image(&format!("thermal/{class}/{index}.png"), image::ImageBuffer::from_fn(64, 64, get_count));
        let get_white = |x, y| image::Rgba([255, 255, 255, 255 - shape[(x, y)][0]]);
        directory.save_image(&format!("white/{class}/{index}.png"), image::RgbaImage::from_fn(64, 64, get_white));
    }
    for source in ["thermal", "white"] {
        let output =
            directory.run_successfully(&format!("train --data {source} {TINY} --epochs 15 --run {source}-run --json"));
        assert_eq!(output.stderr.contains("values run from 51400 to 51480"), source == "thermal", "{}", output.stderr);
        assert!(get_number(&output.parse_json()["accuracy_tta"]) > 0.9);
        let arguments = format!("predict {source}/bar/0.png {source}/disc/1.png --run {source}-run --format jsonl");
        let predictions = directory.run_successfully(&arguments).parse_json_lines();
        assert!(predictions[0]["label"] == "bar" && predictions[1]["label"] == "disc");
    }
    let output = directory.run_successfully("predict thermal --run runs/fixture");
    output.assert_stderr_contains(&["120 images, such as", "values from 51400 to 51451 lose their contrast"]);
}
