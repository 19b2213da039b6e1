//! `cifar export`.

use super::Outcome;
use super::console::Console;
use super::options::ModelOption;
use super::output::Outputs;
use super::text::escape_controls;
use crate::error::usage;
use crate::export::{describe_preprocessing, to_onnx, to_state_dict};
use crate::files::OutputFile;
use anyhow::Result;
use std::io::{Write, stdout};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelOption,
    /// Where to write: FILE.onnx, or FILE.safetensors for a PyTorch state dict [default: model.onnx beside the model]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Make the ONNX model take images of any size, and resize and crop them itself
    #[arg(long)]
    any_size: bool,
}

impl Arguments {
    pub fn run(self, console: &Console) -> Result<Outcome> {
        let (model, path) = self.model.open(console)?;
        let output = self
            .output
            .unwrap_or_else(|| if path.is_dir() { path.join("model.onnx") } else { path.with_extension("onnx") });
        let mut file = Outputs::for_export(&path).open(&output)?;
        let (size, steps) = (model.card.size, describe_preprocessing(&model.card));
        // A stream such as /dev/stdout has no extension.
        let (bytes, description) = match output.extension().map(|name| name.to_string_lossy().to_lowercase()).as_deref()
        {
            None | Some("onnx") if self.any_size => (
                to_onnx(&model, true),
                "Its input `image` is N x 3 x any height x any width, RGB from 0 to 1; its output is `probabilities`."
                    .into(),
            ),
            None | Some("onnx") => (
                to_onnx(&model, false),
                format!(
                    "Its input `image` is N x 3 x {size} x {size}, RGB from 0 to 1; its output is `probabilities`.\nFirst {steps}, or export with --any-size."
                ),
            ),
            Some("safetensors") if self.any_size => {
                return Err(usage!("--any-size needs an --output that ends in .onnx"));
            }
            Some("safetensors") => (
                to_state_dict(&model)?,
                "It is a PyTorch state dict; examples/pytorch_model.py builds its network.".into(),
            ),
            Some(extension) => {
                return Err(usage!(
                    "export does not write .{extension} files. End --output in .onnx, or in .safetensors for a PyTorch state dict"
                ));
            }
        };
        file.write_all(&bytes)?;
        let is_stream = matches!(file, OutputFile::Stream(_));
        file.commit()?;
        if !is_stream {
            writeln!(stdout(), "Wrote {}. {description}", escape_controls(&output.display().to_string()))?;
        }
        Ok(Outcome::Done)
    }
}
