use crate::support::*;
use image::codecs::png::PngEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage, imageops};
use std::collections::BTreeMap;

/// A dark wedge in one corner, which differs under every rotation and flip.
fn draw_wedge(width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| {
        Rgb([if 2 * x * height + y * width < width * height * 3 / 4 && x > 3 { 40 } else { 255 }; 3])
    })
}

/// Every class's probability, for each file in the directory `in`.
fn predict_probabilities(directory: &TestDirectory) -> BTreeMap<String, Vec<f64>> {
    let entry = |prediction: serde_json::Value| {
        let top = prediction["top"]
            .as_array()
            .unwrap()
            .iter()
            .map(|rank| (rank["label"].to_string(), get_number(&rank["confidence"])));
        (prediction["path"].as_str().unwrap()[3..].to_owned(), BTreeMap::from_iter(top).into_values().collect())
    };
    directory.run_successfully("predict in --format jsonl --top 5").parse_json_lines().into_iter().map(entry).collect()
}

fn compute_l1_distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).sum()
}

fn encode_png(image: &RgbImage, prepare: impl FnOnce(&mut PngEncoder<&mut Vec<u8>>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = PngEncoder::new(&mut bytes);
    prepare(&mut encoder);
    image.write_with_encoder(encoder).unwrap();
    bytes
}

#[test]
fn every_format_and_bit_depth_gives_the_prediction_of_the_rgb_image() {
    let (directory, reference) = (TestDirectory::with_model(), DynamicImage::from(draw_wedge(90, 60)));
    for extension in ["png", "webp", "gif", "bmp", "tiff"] {
        directory.save_image(&format!("in/rgb.{extension}"), reference.clone());
    }
    directory.save_image("in/grey.png", reference.to_luma8());
    directory.save_image("in/deep.png", reference.to_rgb16());
    directory.save_image("in/deep-grey.tiff", reference.to_luma16());
    directory.write("in/really-webp.jpg", directory.read("in/rgb.webp"));
    directory.write("in/no-extension", directory.read("in/rgb.png"));
    let hidden = |x, y| {
        if reference.as_rgb8().unwrap()[(x, y)][0] == 255 {
            Rgba([x as u8, 200, y as u8, 0])
        } else {
            Rgba([40, 40, 40, 255])
        }
    };
    directory.save_image("in/transparent.png", RgbaImage::from_fn(90, 60, hidden));
    let mut animation = Vec::new();
    image::codecs::gif::GifEncoder::new(&mut animation)
        .encode_frames([reference.to_rgba8(), reference.flipv().to_rgba8()].map(image::Frame::new))
        .unwrap();
    directory.write("in/animated.gif", animation);
    directory.save_image("in/lossy.jpg", reference);

    let mut predictions = predict_probabilities(&directory);
    assert!(compute_l1_distance(&predictions.remove("lossy.jpg").unwrap(), &predictions["rgb.png"]) < 0.15);
    assert_eq!(predictions.len(), 12);
    predictions.iter().for_each(|(name, prediction)| assert_eq!(prediction, &predictions["rgb.png"], "{name}"));
}

#[test]
fn orientation_and_colour_profiles_are_applied() {
    let (directory, upright) = (TestDirectory::with_model(), draw_wedge(32, 32));
    directory.save_image("in/upright.png", upright.clone());
    let sideways = imageops::rotate270(&upright);
    directory.save_image("in/sideways.png", sideways.clone());
    let rotate_90 = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    directory
        .write("in/tagged.png", encode_png(&sideways, |encoder| encoder.set_exif_metadata(rotate_90.into()).unwrap()));

    // A profile with red and blue exchanged, on pixels with the two exchanged.
    let paint = |colour: [u8; 3]| {
        RgbImage::from_fn(32, 32, |x, y| if upright[(x, y)][0] == 255 { Rgb([128; 3]) } else { Rgb(colour) })
    };
    let mut profile = moxcms::ColorProfile::new_srgb();
    (profile.red_colorant, profile.blue_colorant, profile.cicp) = (profile.blue_colorant, profile.red_colorant, None);
    directory.save_image("in/red.png", paint([250, 20, 20]));
    directory.save_image("in/blue.png", paint([20, 20, 250]));
    directory.write(
        "in/profiled.png",
        encode_png(&paint([20, 20, 250]), |encoder| encoder.set_icc_profile(profile.encode().unwrap()).unwrap()),
    );

    let predictions = predict_probabilities(&directory);
    assert!(
        predictions["tagged.png"] == predictions["upright.png"]
            && predictions["sideways.png"] != predictions["upright.png"]
    );
    assert!(
        compute_l1_distance(&predictions["profiled.png"], &predictions["red.png"])
            < compute_l1_distance(&predictions["blue.png"], &predictions["red.png"]) / 4.0
    );
}

#[test]
fn downscaling_is_anti_aliased() {
    let directory = TestDirectory::with_model();
    directory.save_image(
        "in/chequered.png",
        RgbImage::from_fn(640, 640, |x, y| Rgb([if (x + y) % 2 == 0 { 0 } else { 254 }; 3])),
    );
    directory.save_image("in/grey.png", RgbImage::from_pixel(1, 1, Rgb([127; 3])));
    let predictions = predict_probabilities(&directory);
    assert_eq!(predictions["chequered.png"], predictions["grey.png"]);
}

#[test]
fn broken_and_unsupported_files_are_named_and_the_rest_are_processed() {
    let directory = TestDirectory::with_model();
    let (jpeg, mut huge) = (
        encode_image(imageops::resize(&generate_image(1, 0), 200, 200, imageops::Nearest), ImageFormat::Jpeg),
        encode_image(generate_image(0, 0), ImageFormat::Bmp),
    );
    huge[18..26].copy_from_slice(&[20_000u32.to_le_bytes(); 2].concat());
    let files: [(_, &[u8], _); 6] = [
        ("a.jpg", &jpeg[..jpeg.len() / 2], "incomplete"),
        ("b.png", b"", "empty"),
        ("c.jpg", b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC images are not supported. Convert"),
        ("d.avif", b"\0\0\0\x18ftypavif\0\0\0\0", "AVIF"),
        ("e.jpg", b"<html>Not found</html>", "not a PNG"),
        ("f.bmp", &huge, "300 megapixels"),
    ];
    files.iter().for_each(|(name, bytes, _)| directory.write(&format!("in/{name}"), bytes));
    directory.write("in/whole.jpg", &jpeg);
    let predictions = directory
        .run("predict in --format jsonl")
        .assert_exit_code(3)
        .assert_stderr_contains(&["a.jpg", "6 of 7"])
        .parse_json_lines();
    for ((name, _, cause), prediction) in files.iter().zip(&predictions) {
        assert!(
            prediction["path"].as_str().unwrap().ends_with(name)
                && prediction["error"].as_str().unwrap().contains(cause),
            "{prediction}"
        );
    }
    assert!(predictions[6]["label"].is_string());
}

#[test]
fn directories_are_walked_in_order_skipping_other_files_and_symlink_loops() {
    let directory = TestDirectory::with_model();
    for name in [".DS_Store", "._b.png", "Thumbs.db", ".git/x.png", "notes.txt"] {
        directory.write(&format!("in/{name}"), "BMW: a note, not a bitmap");
    }
    directory.run("predict in").assert_exit_code(1).assert_stderr_contains(&["no images"]);
    ["z.png", "b.png", "m/ünï cödé.png"]
        .iter()
        .for_each(|name| directory.save_image(&format!("in/{name}"), generate_image(0, 0)));
    #[cfg(unix)]
    std::os::unix::fs::symlink("..", directory.path("in/m/loop")).unwrap();
    let paths: Vec<_> = directory
        .run_successfully("predict in --format jsonl")
        .parse_json_lines()
        .iter()
        .map(|prediction| prediction["path"].as_str().unwrap().replace('\\', "/"))
        .collect();
    assert_eq!(paths, ["in/b.png", "in/m/ünï cödé.png", "in/z.png"]);
    directory.run("predict absent").assert_exit_code(1).assert_stderr_contains(&["absent"]);
}

#[cfg(unix)]
#[test]
fn names_are_escaped_in_csv_json_html_and_the_terminal() {
    let directory = TestDirectory::new();
    let (class, file) = ("=<img src=x>\u{1b}[31m", "@a,\"b\"\n<script>.png");
    directory.create_class_directories("set", &[class, "plain"], 30);
    directory.save_image(file, generate_image(0, 1));
    let training = directory.run_successfully(&format!("train --data set {TINY} --epochs 10 --run run"));
    let predict = |options: &str| {
        CommandOutput::from(
            directory.create_command(&format!("predict --run run {options}")).arg(file).output().unwrap(),
        )
        .assert_exit_code(0)
    };

    let row = csv::Reader::from_reader(predict("--format csv").stdout.as_bytes()).records().next().unwrap().unwrap();
    assert_eq!([&row[0], &row[1]], [format!("'{file}"), format!("'{class}")]);
    let prediction = predict("--format jsonl").parse_json();
    assert!(prediction["path"] == file && prediction["label"] == class);
    for output in
        [training.stderr, predict("--html gallery.html").stdout, directory.run_successfully("eval --run run").stdout]
    {
        assert!(!output.contains('\u{1b}') && output.contains("<img src=x>"), "{output}");
    }
    for page in ["gallery.html", "run/report.html"].map(|page| directory.read_text(page)) {
        assert!(!page.contains("<img src=x>") && !page.contains("<script>") && page.contains("&lt;img src=x&gt;"));
    }
}

#[test]
fn a_failure_preserves_the_output_file_and_a_closed_pipe_is_not_an_error() {
    let directory = TestDirectory::with_model();
    directory.write("in/notes.txt", "no images");
    directory.write("predictions.csv", "original");
    directory.run("predict in --output predictions.csv").assert_exit_code(1);
    assert_eq!(directory.read_text("predictions.csv"), "original");

    directory.save_image("in/a.png", generate_image(0, 0));
    directory.run("predict in --output in/a.png").assert_exit_code(2).assert_stderr_contains(&["refusing to replace"]);
    directory.run_successfully("predict in --output predictions.csv --top 2");
    assert!(directory.read_text("predictions.csv").starts_with("path,label,confidence,label_2,confidence_2,error\n"));

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(
        CommandOutput::from(directory.create_command("predict in --quiet").stdout(writer).output().unwrap())
            .assert_exit_code(0)
            .stderr,
        ""
    );
}
