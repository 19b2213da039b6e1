//! An optimiser step on the flat parameter buffer.

use super::Engine;
use crate::graph::Graph;
use burn::tensor::Tensor;

/// How one parameter changes in a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UpdateRule {
    /// The parameter and its velocity stay as they are, and its gradient is not read.
    Frozen,
    Sgd(SgdParams),
    Muon(MuonParams),
    Adamw(AdamwParams),
}

/// As `torch.optim.SGD`: `g = gradient + weight_decay * param` and `velocity = momentum * velocity + g`.
/// The step is `-learning_rate` times `g + momentum * velocity` with `nesterov`, or else times `velocity`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SgdParams {
    pub learning_rate: f32,
    pub momentum: f32,
    pub weight_decay: f32,
    pub nesterov: bool,
}

/// Views a weight as a matrix with a column for each output channel. Rescales it to the norm
/// `sqrt(out_channels)`, and steps against Nesterov's direction, scaled to norm 1 and then orthogonalised.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MuonParams {
    pub learning_rate: f32,
    pub momentum: f32,
    pub newton_schulz_steps: usize,
}

/// As `torch.optim.AdamW`, with its bias corrections folded into `step_size` and `epsilon`. The velocity and the second
/// moment move by `moment_rates` towards `gradient_scale * gradient` and its square. The step is
/// `-step_size * velocity / (sqrt(second_moment) + epsilon) - decay_rate * param`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamwParams {
    pub gradient_scale: f32,
    /// 1 less each of PyTorch's `betas`.
    pub moment_rates: [f32; 2],
    pub step_size: f32,
    pub epsilon: f32,
    pub decay_rate: f32,
}

/// All are flat. A backend may update a buffer in place if no other tensor shares it.
pub struct ParamState {
    pub params: Tensor<1>,
    pub velocity: Tensor<1>,
    /// Present if, and only if, every rule is `Adamw` or `Frozen`.
    pub second_moment: Option<Tensor<1>>,
}

/// Dynamic loss scaling, which keeps f16 gradients between underflow and overflow. A step whose gradient
/// is not finite is skipped and lowers the scale; a long run of finite steps raises it.
#[derive(Clone)]
pub struct LossScaler {
    /// `[scale, finite_step_count]`. It stays on the device, so that a step reads nothing back.
    pub state: Tensor<1>,
}

impl LossScaler {
    pub const INITIAL_SCALE: f32 = 16.0;
}

impl Engine {
    /// `None` unless the engine keeps gradients in f16.
    pub fn create_loss_scaler(&self, scale: f32, finite_step_count: u32) -> Option<LossScaler> {
        self.uses_f16().then(|| LossScaler { state: self.create_tensor(vec![scale, finite_step_count as f32], [2]) })
    }

    /// `alpha * x + beta * y`.
    pub fn axpby<const D: usize>(&self, alpha: f64, x: Tensor<D>, beta: f64, y: Tensor<D>) -> Tensor<D> {
        match self {
            Self::Cpu(cpu) => cpu.axpby(alpha as f32, x, beta as f32, y),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.axpby(alpha as f32, x, beta as f32, y),
        }
    }

    /// `rules` is indexed by [`ParamId`](crate::graph::ParamId), and `gradient` is flat. With a `loss_scaler`,
    /// `gradient` carries its scale, which is then updated.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    pub fn update_params(
        &self,
        graph: &Graph,
        rules: &[UpdateRule],
        state: ParamState,
        gradient: Tensor<1>,
        loss_scaler: Option<&mut LossScaler>,
    ) -> ParamState {
        match self {
            Self::Cpu(cpu) => cpu.update_params(graph, rules, state, gradient),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.update_params(graph, rules, state, gradient, loss_scaler),
        }
    }
}
