//! The global pool, the linear layer and the loss. Features, logits and their gradients are row-major f32 matrices.

use super::bounds::BoundsCheck;
use super::reduce::{sum_over_cube, sum_strided};
use super::vector::Vec4;
use super::{CUBE_SIZE, get_cube_index};
use cubecl::prelude::*;

/// One shard's images, which are rows `first_image..first_image + image_count` of the features.
#[derive(CubeLaunch, CubeType)]
pub struct GlobalPoolShape {
    first_image: usize,
    image_count: usize,
    channels: usize,
    padded_channels: usize,
    pixel_count: usize,
    is_max: u32,
}

#[cube]
impl GlobalPoolShape {
    /// Elements of the map at one pixel. The kernels take a thread for each.
    fn get_pixel_len(&self) -> usize {
        self.image_count * self.padded_channels
    }

    /// The index in `map` of the first maximum over the pixels of this thread's image and channel.
    fn find_spatial_argmax<E: Float>(&self, map: &[E]) -> usize {
        let mut argmax = ABSOLUTE_POS;
        let mut maximum = map[argmax];
        for index in range_stepped(ABSOLUTE_POS, map.len(), self.get_pixel_len()) {
            argmax = select(map[index] > maximum, index, argmax);
            maximum = select(map[index] > maximum, map[index], maximum);
        }
        argmax
    }
}

/// `features` is `[batch][channels + 1]`. Its last column is 1, the factor of the head's bias.
#[cube(launch)]
pub fn global_pool_forward<E: Float>(
    map: &[E],
    features: &mut [f32],
    shape: GlobalPoolShape,
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    let (image, channel) = (ABSOLUTE_POS / shape.padded_channels, ABSOLUTE_POS % shape.padded_channels);
    if image < shape.image_count && channel < shape.channels {
        let mut feature = 0f32;
        if shape.is_max == 1 {
            feature = f32::cast_from(map[shape.find_spatial_argmax::<E>(map)]);
        } else {
            for index in range_stepped(ABSOLUTE_POS, map.len(), shape.get_pixel_len()) {
                feature += f32::cast_from(map[index]);
            }
            feature /= shape.pixel_count as f32;
        }
        let start = (shape.first_image + image) * (shape.channels + 1);
        features[start + channel] = feature;
        if channel == 0 {
            features[start + shape.channels] = 1f32;
        }
    }
    bounds.instrument_kernel();
}

/// The linear layer in the flat parameter buffer: `weight` is `[channels][class_count]`.
#[derive(CubeLaunch, CubeType)]
pub struct LinearLayout {
    weight_offset: usize,
    bias_offset: usize,
    has_bias: u32,
    channels: usize,
    class_count: usize,
    /// Multiplies the weight, but not the bias.
    factor: f32,
}

#[cube]
impl LinearLayout {
    /// The rows of the weight, followed by the bias as one more.
    fn get_row_count(&self) -> usize {
        self.channels + self.has_bias as usize
    }

    fn get_offset(&self, row: usize, class: usize) -> usize {
        select(row < self.channels, self.weight_offset + row * self.class_count, self.bias_offset) + class
    }

    fn get_factor(&self, row: usize) -> f32 {
        select(row < self.channels, self.factor, 1f32)
    }
}

/// Results that a cube of the linear kernels computes; `CUBE_SIZE / LINEAR_OUTPUTS` threads share each sum.
pub const LINEAR_OUTPUTS: usize = 8;

/// In each of a cube's first `LINEAR_OUTPUTS` threads, the sum over the threads that share its result.
#[cube]
fn sum_shared_output(value: f32) -> f32 {
    let mut shared = Shared::<[Vec4]>::new_slice(CUBE_SIZE);
    shared[UNIT_POS as usize] = Vec4::new(value);
    sync_cube();
    let end = select((UNIT_POS as usize) < LINEAR_OUTPUTS, CUBE_SIZE, 0usize);
    sum_strided(&shared, UNIT_POS as usize, end, LINEAR_OUTPUTS).extract(0usize)
}

/// `logits` is `[batch][class_count]`.
#[cube(launch)]
pub fn linear_forward(
    features: &[f32],
    params: &[f32],
    logits: &mut [f32],
    layout: LinearLayout,
    bounds: &mut BoundsCheck,
) {
    let output = get_cube_index() * LINEAR_OUTPUTS + UNIT_POS as usize % LINEAR_OUTPUTS;
    let (image, class) = (output / layout.class_count, output % layout.class_count);
    let row_count = select(output < logits.len(), layout.get_row_count(), 0usize);
    let mut sum = 0f32;
    for row in range_stepped(UNIT_POS as usize / LINEAR_OUTPUTS, row_count, CUBE_SIZE / LINEAR_OUTPUTS) {
        let weight = params[layout.get_offset(row, class)] * layout.get_factor(row);
        sum += features[image * (layout.channels + 1) + row] * weight;
    }
    let sum = sum_shared_output(sum);
    if (UNIT_POS as usize) < LINEAR_OUTPUTS && output < logits.len() {
        logits[output] = sum;
    }
    bounds.instrument_kernel();
}

/// The gradients of the weight and the bias.
#[cube(launch)]
pub fn linear_wgrad(
    features: &[f32],
    grad_logits: &[f32],
    grad_params: &mut [f32],
    layout: LinearLayout,
    bounds: &mut BoundsCheck,
) {
    let output = get_cube_index() * LINEAR_OUTPUTS + UNIT_POS as usize % LINEAR_OUTPUTS;
    let (row, class) = (output / layout.class_count, output % layout.class_count);
    let image_count = select(row < layout.get_row_count(), grad_logits.len() / layout.class_count, 0usize);
    let mut sum = 0f32;
    for image in range_stepped(UNIT_POS as usize / LINEAR_OUTPUTS, image_count, CUBE_SIZE / LINEAR_OUTPUTS) {
        sum += features[image * (layout.channels + 1) + row] * grad_logits[image * layout.class_count + class];
    }
    let sum = sum_shared_output(sum);
    if (UNIT_POS as usize) < LINEAR_OUTPUTS && row < layout.get_row_count() {
        grad_params[layout.get_offset(row, class)] = sum * layout.get_factor(row);
    }
    bounds.instrument_kernel();
}

/// Maps `grad_logits` through the linear layer and the global pool to `grad_map`, which has the shape of `map`.
#[cube(launch)]
pub fn head_dgrad<E: Float>(
    map: &[E],
    params: &[f32],
    grad_logits: &[f32],
    grad_map: &mut [E],
    shape: GlobalPoolShape,
    layout: LinearLayout,
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    let (image, channel) = (ABSOLUTE_POS / shape.padded_channels, ABSOLUTE_POS % shape.padded_channels);
    if image < shape.image_count {
        let mut gradient = 0f32;
        for class in 0..select(channel < shape.channels, layout.class_count, 0usize) {
            let grad_logit = grad_logits[(shape.first_image + image) * layout.class_count + class];
            gradient += grad_logit * params[layout.get_offset(channel, class)];
        }
        gradient *= layout.factor / select(shape.is_max == 1, 1f32, shape.pixel_count as f32);
        let mut argmax = 0usize;
        if shape.is_max == 1 {
            argmax = shape.find_spatial_argmax::<E>(map);
        }
        for index in range_stepped(ABSOLUTE_POS, grad_map.len(), shape.get_pixel_len()) {
            grad_map[index] = E::cast_from(select(shape.is_max == 0 || index == argmax, gradient, 0f32));
        }
    }
    bounds.instrument_kernel();
}

/// Words in an image's target: two labels, and then the bits of their weights.
pub const TARGET_LEN: usize = 4;

/// In one cube: the label-smoothed cross-entropy summed over the batch, the count of correct
/// predictions, and `grad_logits`, the gradient of `loss * loss_scale[0]`.
#[cube(launch)]
pub fn cross_entropy(
    logits: &[f32],
    targets: &[u32],
    loss_scale: &[f32],
    loss: &mut [f32],
    correct_count: &mut [f32],
    grad_logits: &mut [f32],
    label_smoothing: f32,
    bounds: &mut BoundsCheck,
) {
    let image_count = targets.len() / TARGET_LEN;
    let class_count = logits.len() / image_count;
    let mut loss_sum = 0f32;
    let mut correct_sum = 0f32;
    for image in range_stepped(UNIT_POS as usize, image_count, CUBE_SIZE) {
        let (start, end) = (image * class_count, (image + 1) * class_count);
        let offset = image * TARGET_LEN;
        let (label, partner_label) = (start + targets[offset] as usize, start + targets[offset + 1] as usize);
        let (weight, partner_weight) = (f32::reinterpret(targets[offset + 2]), f32::reinterpret(targets[offset + 3]));
        let total_weight = weight + partner_weight;
        let mut argmax = start;
        let mut maximum = logits[start];
        for index in start..end {
            argmax = select(logits[index] > maximum, index, argmax);
            maximum = select(logits[index] > maximum, logits[index], maximum);
        }
        let mut exp_sum = 0f32;
        for index in start..end {
            exp_sum += (logits[index] - maximum).exp();
        }
        let log_normalizer = maximum + exp_sum.ln();
        for index in start..end {
            let label_weight =
                select(index == label, weight, 0f32) + select(index == partner_label, partner_weight, 0f32);
            let target = total_weight * label_smoothing / class_count as f32 + label_weight * (1.0 - label_smoothing);
            let log_probability = logits[index] - log_normalizer;
            loss_sum -= target * log_probability;
            grad_logits[index] = (total_weight * log_probability.exp() - target) * loss_scale[0];
        }
        correct_sum += f32::cast_from(argmax == select(weight >= partner_weight, label, partner_label));
    }
    let mut sums = Vec4::new(loss_sum);
    sums.insert(1usize, correct_sum);
    let sums = sum_over_cube(sums);
    if UNIT_POS == 0 {
        loss[0] = sums.extract(0usize);
        correct_count[0] = sums.extract(1usize);
    }
    bounds.instrument_kernel();
}

/// `output = values * factor[0]`.
#[cube(launch)]
pub fn scale(values: &[f32], factor: &[f32], output: &mut [f32], bounds: &mut BoundsCheck) {
    if ABSOLUTE_POS < output.len() {
        output[ABSOLUTE_POS] = values[ABSOLUTE_POS] * factor[0];
    }
    bounds.instrument_kernel();
}
