//! Trains on generated images with progress reports, and then uses the model.

use cifar::{EpochReport, LabelledImages, Model, Observer, Pixels, Settings, Split, Trainer};

struct ProgressPrinter;

impl Observer for ProgressPrinter {
    fn on_epoch(&self, report: EpochReport) {
        println!("epoch {} of {}: loss {:.2}", report.epoch, report.epoch_count, report.train_loss);
    }

    fn on_warning(&self, message: &str) {
        eprintln!("warning: {message}");
    }
}

/// Noise in which one colour channel is brighter.
fn generate_rgb(bright_channel: usize) -> Vec<u8> {
    (0..16 * 16 * 3).map(|index| fastrand::u8(..128) + if index % 3 == bright_channel { 100 } else { 0 }).collect()
}

fn main() -> anyhow::Result<()> {
    let mut images = LabelledImages::default();
    for (channel, class) in ["red", "green", "blue"].into_iter().enumerate().cycle().take(300) {
        images.push(Pixels { width: 16, height: 16, rgb: &generate_rgb(channel) }, class, Split::Train)?;
    }
    let settings =
        Settings::default().set("data.size", "16")?.set("model.widths", "[16, 16]")?.set("train.epochs", "8")?;
    let run_directory = tempfile::tempdir()?;
    let summary = Trainer::new(&settings).images(&images).observer(&ProgressPrinter).train(run_directory.path())?;
    println!("test accuracy {:.3}", summary.accuracy_tta);

    let (model, rgb) = (Model::open(run_directory.path())?, generate_rgb(2));
    let image = [Pixels { width: 16, height: 16, rgb: &rgb }];
    println!("{:?}", model.classify(&image)?[0][0]);
    println!("logits {:?}", model.compute_logits(&image)?[0]);
    println!("{} features", model.compute_embeddings(&image)?[0].len());
    println!("{} bytes of ONNX", model.to_onnx()?.len());
    Ok(())
}
