//! The networks that `model.architecture` can name. Each family is a function to a [`Graph`].

mod airbench;
mod cifar_resnet;
mod custom;
mod resnet;
mod vgg;
mod wide_resnet;

pub use airbench::{STEM_CHANNELS, STEM_PATCH_LEN, TUNED_SIZE, TUNED_WIDTHS, choose_widths};
pub use custom::{LAYERS_KEY, Layer, describe_position};

use crate::graph::{Activation, Graph};
use serde::{Deserialize, Serialize};
use std::fmt;

pub const AIRBENCH: &str = "airbench";
pub const CUSTOM: &str = "custom";
const MIN_SIZE: usize = 3;
pub const MAX_SIZE: usize = 1024;

type BuildFn = fn(&BuildOptions) -> Result<Graph, Violation>;

/// In a name, each part in capitals between hyphens stands for a number.
const MODELS: &[(&str, BuildFn)] = &[
    (AIRBENCH, airbench::build),
    ("resnet20", cifar_resnet::build::<20>),
    ("resnet32", cifar_resnet::build::<32>),
    ("resnet44", cifar_resnet::build::<44>),
    ("resnet56", cifar_resnet::build::<56>),
    ("resnet110", cifar_resnet::build::<110>),
    ("resnet18", |options| resnet::build(options, [2, 2, 2, 2])),
    ("resnet34", |options| resnet::build(options, [3, 4, 6, 3])),
    ("wrn-DEPTH-WIDTH", wide_resnet::build),
    ("vgg11", vgg::build),
    (CUSTOM, custom::build),
];

/// A setting's key, and the rule that its value breaks.
pub type Violation = (&'static str, String);

pub fn require(condition: bool, key: &'static str, rule: impl Into<String>) -> Result<(), Violation> {
    if condition { Ok(()) } else { Err((key, rule.into())) }
}

/// A network's description, as a model's header stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Architecture {
    pub name: String,
    /// Only `airbench` reads `widths`, `depth` and `residual`.
    pub widths: Vec<usize>,
    pub depth: usize,
    pub residual: bool,
    pub activation: Activation,
    /// Whether `resnet18` and `resnet34` begin with a strided 7x7 convolution and a max-pool.
    pub imagenet_stem: bool,
    /// Only `custom` reads them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<Layer>,
}

struct BuildOptions<'a> {
    architecture: &'a Architecture,
    /// The numbers in the architecture's name.
    name_numbers: Vec<usize>,
    class_count: usize,
}

impl Architecture {
    /// Panics unless [`validate`](Self::validate) accepts the architecture.
    pub fn build_graph(&self, class_count: usize) -> Graph {
        self.try_build_graph(class_count).expect("an architecture is validated when it is read")
    }

    fn try_build_graph(&self, class_count: usize) -> Result<Graph, Violation> {
        for (pattern, build) in MODELS {
            if let Some(name_numbers) = match_name(pattern, &self.name) {
                return build(&BuildOptions { architecture: self, name_numbers, class_count });
            }
        }
        let names: Vec<_> = MODELS.iter().map(|&(pattern, _)| pattern).collect();
        Err(("model.architecture", format!("must be one of {}", names.join(", "))))
    }

    /// Checks the description, and that images of spatial size `size` fit it.
    pub fn validate(&self, size: usize) -> Result<(), Violation> {
        self.try_build_graph(1)?;
        if self.name == CUSTOM {
            custom::check_spatial_sizes(&self.layers, size.min(MAX_SIZE))?;
        }
        let min_size = self.compute_min_size();
        let reason = match self.name.as_str() {
            AIRBENCH => format!(", given the {} blocks of model.widths", self.widths.len()),
            name => format!(" for {name}"),
        };
        require(
            (min_size..=MAX_SIZE).contains(&size),
            "data.size",
            format!("must be from {min_size} to {MAX_SIZE}{reason}"),
        )
    }

    /// See [`Graph::count_flops`].
    pub fn count_flops(&self, size: usize) -> f64 {
        self.build_graph(1).count_flops(size)
    }

    /// The smallest `data.size` that the network takes.
    pub fn compute_min_size(&self) -> usize {
        self.build_graph(1).compute_min_input_size().max(MIN_SIZE)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.name.as_str() {
            AIRBENCH => write!(formatter, "widths {:?}", self.widths),
            name => formatter.write_str(name),
        }
    }
}

/// Returns the numbers in `name` if it fits `pattern`.
fn match_name(pattern: &str, name: &str) -> Option<Vec<usize>> {
    let (mut numbers, mut parts) = (Vec::new(), name.split('-'));
    for expected in pattern.split('-') {
        let part = parts.next()?;
        if expected.bytes().all(|byte| byte.is_ascii_uppercase()) {
            numbers.push(part.parse().ok()?);
        } else if part != expected {
            return None;
        }
    }
    parts.next().is_none().then_some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(name: &str, imagenet_stem: bool) -> Architecture {
        let widths = TUNED_WIDTHS.into();
        Architecture {
            name: name.into(),
            widths,
            depth: 2,
            residual: false,
            activation: Activation::Relu,
            imagenet_stem,
            layers: Vec::new(),
        }
    }

    #[test]
    fn parameter_counts_are_the_published_ones() {
        for (name, imagenet_stem, class_count, expected) in [
            ("resnet20", false, 10, 269_722),
            ("resnet56", false, 10, 853_018),
            ("resnet18", false, 10, 11_173_962),
            ("resnet18", true, 1000, 11_689_512),
            ("resnet34", true, 1000, 21_797_672),
            ("wrn-28-10", false, 10, 36_479_194),
        ] {
            assert_eq!(describe(name, imagenet_stem).build_graph(class_count).param_len(), expected, "{name}");
        }
    }

    #[test]
    fn invalid_names_are_rejected() {
        for name in [
            "",
            "resnet",
            "resnet21",
            "wrn",
            "wrn-16",
            "wrn-15-4",
            "wrn-4-1",
            "wrn-16-0",
            "wrn-16-4-1",
            "wrn-DEPTH-WIDTH",
        ] {
            assert_eq!(describe(name, false).validate(32).unwrap_err().0, "model.architecture", "{name}");
        }
    }
}
