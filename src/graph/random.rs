//! Seeded random graphs for property tests.

use super::*;
use fastrand::Rng;

/// Feature maps keep at least this spatial size, so that batch statistics are well conditioned.
const MIN_SIZE: usize = 2;
const CHANNEL_COUNTS: [usize; 6] = [2, 3, 5, 8, 11, 17];

struct Generator {
    rng: Rng,
    net: GraphBuilder,
    /// By [`TensorId`].
    sizes: Vec<usize>,
    is_smooth: bool,
}

/// Returns a graph and its input size. With `is_smooth` it has no ReLU and no max-pool, so its
/// gradients are continuous and rounding changes them only slightly.
pub fn generate_graph(seed: u64, is_smooth: bool) -> (Graph, usize) {
    let mut rng = Rng::with_seed(seed);
    let input_size = rng.usize(4..=10);
    let mut generator = Generator { rng, net: GraphBuilder::default(), sizes: vec![input_size], is_smooth };
    let mut x = TensorId::INPUT;
    if generator.rng.u8(..4) == 0 {
        x = generator.add_stem();
    }
    for _ in 0..generator.rng.usize(2..=5) {
        x = generator.add_layer(x);
    }
    let Generator { mut rng, mut net, .. } = generator;
    let (features, class_count) = (net.get_channels(x), rng.usize(2..=5));
    let divisor = [1.0, 3.0][rng.usize(..2)];
    let init = Init::Uniform(divisor / (features as f32).sqrt());
    let weight = net.add_param("head.weight", &[features, class_count], init, ParamRole::Head);
    let bias = rng.bool().then(|| net.add_param("head.bias", &[class_count], init, ParamRole::Head));
    let pool = if is_smooth || rng.bool() { PoolKind::Average } else { PoolKind::Max };
    let mut graph = net.finish(Head { input: x, pool, weight, bias, divisor });
    for op in &mut graph.nodes {
        if let Op::Pointwise(Pointwise { affine: Affine::BatchNorm(norm), .. }) = op {
            norm.is_frozen = rng.u8(..4) == 0;
        }
    }
    (graph, input_size)
}

impl Generator {
    fn add_layer(&mut self, x: TensorId) -> TensorId {
        let (channels, size) = (self.net.get_channels(x), self.sizes[x.0]);
        let out_channels = CHANNEL_COUNTS[self.rng.usize(..CHANNEL_COUNTS.len())];
        match self.rng.u8(..8) {
            0..=2 => {
                let window = self.choose_window(size);
                let can_pool = !self.is_smooth && window.compute_output_size(size) >= 2 * MIN_SIZE;
                let fused_max_pool = can_pool && self.rng.bool();
                let y = self.add_conv(x, out_channels, window, fused_max_pool);
                if self.rng.u8(..4) == 0 { y } else { self.add_pointwise(y, None) }
            }
            3 if !self.is_smooth => {
                let window = self.choose_window(size);
                self.sizes.push(window.compute_output_size(size));
                self.net.max_pool2d(x, window)
            }
            // A residual from any earlier map of the same shape, which gives that map several consumers.
            3..=5 => {
                let y = if self.rng.u8(..3) == 0 { x } else { self.add_conv(x, channels, Window::padded(3, 1), false) };
                let has_same_shape =
                    |&other: &TensorId| (self.net.get_channels(other), self.sizes[other.0]) == (channels, size);
                let candidates: Vec<_> = (0..=x.0).map(TensorId).filter(has_same_shape).collect();
                let residual = self.rng.choice(candidates);
                self.add_pointwise(y, residual)
            }
            // A block whose shortcut has nodes of its own.
            _ => {
                let (stride, out_channels) = (self.rng.usize(1..=(size - 1).min(3)), out_channels.max(channels));
                let mut shortcut = if self.rng.bool() {
                    self.sizes.push(size.div_ceil(stride));
                    self.net.subsample(x, stride, out_channels)
                } else {
                    self.add_conv(x, out_channels, Window::padded(1, stride), false)
                };
                if self.rng.bool() && out_channels == channels {
                    shortcut = self.add_pointwise(shortcut, None);
                }
                let y = self.add_conv(x, out_channels, Window::padded(3, stride), false);
                self.add_pointwise(y, Some(shortcut))
            }
        }
    }

    fn choose_window(&mut self, input_size: usize) -> Window {
        loop {
            let kernel_size = [1, 2, 3, 3, 4, 5, 7][self.rng.usize(..7)];
            let random = Window { kernel_size, stride: self.rng.usize(1..=3), padding: self.rng.usize(..kernel_size) };
            let window = if self.rng.u8(..3) == 0 { Window::padded(3, 1) } else { random };
            if (MIN_SIZE..=input_size + 1).contains(&window.compute_output_size(input_size)) {
                return window;
            }
        }
    }

    /// The pattern that an executor may recompute from the images.
    fn add_stem(&mut self) -> TensorId {
        let channels = self.rng.usize(2..=20);
        let x = self.add_conv(TensorId::INPUT, channels, Window { kernel_size: 2, stride: 1, padding: 0 }, false);
        let bias = self.net.add_param("stem.bias", &[channels], Init::Constant(0.0), ParamRole::Bias);
        self.sizes.push(self.sizes[x.0]);
        self.net.pointwise(x, Affine::Bias(bias)).activate(Activation::Silu)
    }

    fn add_conv(&mut self, input: TensorId, out_channels: usize, window: Window, fused_max_pool: bool) -> TensorId {
        let shape = [self.net.get_channels(input), window.kernel_size, window.kernel_size, out_channels];
        let init = Init::Uniform((3.0 / (shape[0] * shape[1] * shape[2]) as f32).sqrt());
        let weight = self.net.add_param(format!("{}.weight", self.sizes.len()), &shape, init, ParamRole::ConvWeight);
        self.sizes.push(window.compute_output_size(self.sizes[input.0]) >> u32::from(fused_max_pool));
        self.net.add_node(Op::Conv2d(Conv2d { input, weight, window, fused_max_pool }))
    }

    fn add_pointwise(&mut self, input: TensorId, residual: Option<TensorId>) -> TensorId {
        let [scale, bias, running_mean, running_var] =
            ["scale", "bias", "mean", "variance"].map(|name| format!("{}.{name}", self.sizes.len()));
        self.sizes.push(self.sizes[input.0]);
        let mut pointwise = match self.rng.u8(..5) {
            0 => self.net.pointwise(input, Affine::Identity),
            1 => {
                let bias =
                    self.net.add_param(bias, &[self.net.get_channels(input)], Init::Constant(0.0), ParamRole::Bias);
                self.net.pointwise(input, Affine::Bias(bias))
            }
            kind => {
                let names = BatchNormNames { scale: (kind > 2).then_some(scale), bias, running_mean, running_var };
                self.net.batch_norm_with_names(names, input)
            }
        };
        if let Some(residual) = residual {
            pointwise = pointwise.add_residual(residual);
        }
        let activations = [None, Some(Activation::Silu), Some(Activation::Gelu), Some(Activation::Relu)];
        match activations[self.rng.usize(..activations.len() - usize::from(self.is_smooth))] {
            Some(activation) => pointwise.activate(activation),
            None => pointwise.finish(),
        }
    }
}
