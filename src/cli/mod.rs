//! The command line: arguments, terminal output and exit status. A file for each command.

mod audit;
mod bench;
mod compare;
mod console;
mod copies;
mod devices;
mod download;
mod embeddings;
mod eval;
mod export;
mod observer;
mod options;
mod output;
mod predict;
mod predictions;
mod scores;
mod signals;
mod text;
mod train;

use crate::error::UsageError;
use crate::monitor::Monitor;
use anyhow::Result;
use clap::{Parser, Subcommand};
use console::Console;
use std::io::{ErrorKind, Write, stdout};
use std::process::ExitCode;

const FAILED: u8 = 1;
const USAGE_ERROR: u8 = 2;
const UNREADABLE_FILES: u8 = 3;
const INTERRUPTED: u8 = 130;

/// Train CIFAR-10 image classifiers in minutes, and classify images with them.
#[derive(Parser)]
#[command(
    name = "cifar",
    version,
    after_help = "Start with `cifar train`, or without a network `cifar train --data shapes`."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print only results, warnings and errors
    #[arg(long, short, global = true)]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train a model, and save it in a run directory
    #[command(
        after_help = "Examples:\n  cifar train\n  cifar train --config fast --seeds 1..5\n  cifar train --data photos --config finetune\n  cifar train --data photos --time 2m"
    )]
    Train(train::Arguments),
    /// Score a model on labelled images
    #[command(after_help = "Examples:\n  cifar eval\n  cifar eval --split val --predictions logits.csv")]
    Eval(eval::Arguments),
    /// Classify images
    #[command(
        after_help = "Examples:\n  cifar predict photos\n  cifar predict photos --output predictions.csv --html gallery.html"
    )]
    Predict(predict::Arguments),
    /// Find likely wrong labels and duplicates in a data set
    #[command(
        after_help = "Examples:\n  cifar audit --data photos --html audit.html\n  cifar audit --data photos --top 50 --keep indices.txt"
    )]
    Audit(audit::Arguments),
    /// Download and verify a data set
    #[command(after_help = "Example:\n  cifar download --data cifar100")]
    Download(download::Arguments),
    /// List the GPUs and the CPU, and what `--backend auto` picks
    #[command(after_help = "Example:\n  cifar devices --json")]
    Devices(devices::Arguments),
    /// Write a model as ONNX, or as a PyTorch state dict
    #[command(
        after_help = "Examples:\n  cifar export --output model.onnx\n  cifar export --output weights.safetensors"
    )]
    Export(export::Arguments),
    /// Tabulate runs, grouping those that differ only by seed
    #[command(after_help = "Example:\n  cifar compare runs")]
    Compare(compare::Arguments),
    /// Time training steps and inference; needs no data
    #[command(after_help = "Example:\n  cifar bench --set train.batch_size=500")]
    Bench(bench::Arguments),
    /// Print a preset as commented TOML, ready to edit
    #[command(after_help = "Example:\n  cifar config fast > mine.toml")]
    Config {
        /// default, fast, best, resnet20, resnet18 or finetune
        #[arg(default_value = "default")]
        preset: String,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  cifar completions bash > ~/.local/share/bash-completion/completions/cifar")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy)]
enum Outcome {
    Done,
    SomeFilesUnreadable,
    Interrupted,
}

impl Outcome {
    fn with_unreadable(file_count: usize) -> Self {
        if file_count == 0 { Self::Done } else { Self::SomeFilesUnreadable }
    }
}

impl Command {
    fn run(self, console: &Console) -> Result<Outcome> {
        let print = |bytes: &[u8]| Ok(stdout().write_all(bytes).map(|()| Outcome::Done)?);
        match self {
            Self::Train(arguments) => arguments.run(console),
            Self::Eval(arguments) => arguments.run(console),
            Self::Predict(arguments) => arguments.run(console),
            Self::Audit(arguments) => arguments.run(console),
            Self::Download(arguments) => arguments.run(console),
            Self::Devices(arguments) => arguments.run(),
            Self::Export(arguments) => arguments.run(console),
            Self::Compare(arguments) => arguments.run(console),
            Self::Bench(arguments) => arguments.run(console),
            Self::Config { preset } => print(crate::config::format_preset(&preset)?.as_bytes()),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut <Cli as clap::CommandFactory>::command(), "cifar", &mut script);
                print(&script)
            }
        }
    }
}

pub fn main() -> ExitCode {
    // `wild` expands patterns such as *.jpg on Windows, whose shells do not.
    let Cli { command, quiet } = Cli::parse_from(wild::args_os());
    std::panic::set_hook(Box::new(report_panic));
    let console = Console::new(quiet);
    let outcome = signals::install_handler().and_then(|()| command.run(&console));
    console.end_task();
    ExitCode::from(match outcome {
        Ok(Outcome::Done) => 0,
        Ok(Outcome::SomeFilesUnreadable) => UNREADABLE_FILES,
        Ok(Outcome::Interrupted) => INTERRUPTED,
        Err(error) if is_closed_pipe(&error) => 0,
        Err(error) => {
            console.print_message(&format!("error: {error:#}"));
            if error.is::<UsageError>() { USAGE_ERROR } else { FAILED }
        }
    })
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let csv_cause = match error.downcast_ref().map(csv::Error::kind) {
        Some(csv::ErrorKind::Io(cause)) => Some(cause),
        _ => None,
    };
    error.downcast_ref::<std::io::Error>().or(csv_cause).is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

/// Libraries report a lost device or exhausted memory by panicking, often on a worker thread.
fn report_panic(panic: &std::panic::PanicHookInfo) {
    let cause = panic.payload_as_str().unwrap_or("unknown cause");
    if crate::error::defer_panic(cause) {
        return;
    }
    let location = panic.location().map(|location| format!(" ({location})")).unwrap_or_default();
    Console::new(false).print_message(&format!("error: fatal failure: {cause}{location}\nSaved checkpoints are intact; `cifar train --resume` continues from the last."));
    std::process::exit(FAILED.into());
}
