//! A model's preprocessing as ONNX nodes, for images of any size.
//!
//! ONNX's `Resize` has no Lanczos filter, and anti-aliases only from opset 18. So each axis is resampled by a matrix
//! product, and the graph computes Pillow's weights for it from the input's shape.

use super::onnx::create_int_attribute;
use super::proto::{FLOAT, Graph};
use crate::config::{Filter, ResizeMode};
use crate::run::ModelCard;
use std::f32::consts::PI;

/// Each method adds to the graph and returns the name of its result.
impl Graph {
    /// Maps `images`, `[N, 3, height, width]` from 0 to 1, to the network's input size.
    pub(super) fn add_preprocessing(&mut self, images: &str, card: &ModelCard) -> String {
        let shape = self.add_node("Shape", &[images]);
        let shape = self.add_node_with_attributes("Cast", &[&shape], vec![create_int_attribute("to", FLOAT.into())]);
        let [height, width] = [2, 3].map(|axis| {
            let index = self.add_integers(&[], &[axis]);
            self.add_node("Gather", &[&shape, &index])
        });
        let shorter_length = self.add_node("Min", &[&height, &width]);
        let weights = [height, width].map(|length| self.add_axis_weights(&length, &shorter_length, card));
        let cropped = self.add_separable_product(images, weights, true);

        let (crop_size, size) = (card.preprocessing.crop_size, card.size);
        if crop_size == size {
            return cropped;
        }
        // As batches are rendered: bilinearly from the stored square, without anti-aliasing.
        let (stored_size, offset) = get_window(card);
        let compute_weight = |index: usize| {
            let crop_start = (card.preprocessing.compute_crop_offset(stored_size) - offset) as f32;
            let centre = ((index / stored_size) as f32 + 0.5) * crop_size as f32 / size as f32 - 0.5 + crop_start;
            (1.0 - (centre.clamp(0.0, (stored_size - 1) as f32) - (index % stored_size) as f32).abs()).max(0.0)
        };
        let weights = self.add_constant(&[size, stored_size], (0..size * stored_size).map(compute_weight).collect());
        self.add_separable_product(&cropped, [weights.clone(), weights], false)
    }

    /// Applies `weights`, each `[output length, input length]`, to the columns and then to the rows. With `is_8_bit`,
    /// each result is clipped and rounded as an 8-bit image is.
    fn add_separable_product(&mut self, images: &str, [rows, columns]: [String; 2], is_8_bit: bool) -> String {
        let transposed = self.add_node("Transpose", &[&columns]);
        let x = self.add_node("MatMul", &[images, &transposed]);
        let x = if is_8_bit { self.add_quantisation(&x) } else { x };
        let x = self.add_node("MatMul", &[&rows, &x]);
        if is_8_bit { self.add_quantisation(&x) } else { x }
    }

    fn add_quantisation(&mut self, x: &str) -> String {
        let x = self.add_scalar_node("Max", x, 0.0);
        let x = self.add_scalar_node("Min", &x, 1.0);
        let x = self.add_scalar_node("Mul", &x, 255.0);
        let x = self.add_node("Round", &[&x]);
        self.add_scalar_node("Div", &x, 255.0)
    }

    /// The matrix that takes an axis of `length` pixels to those of [`get_window`].
    fn add_axis_weights(&mut self, length: &str, shorter_length: &str, card: &ModelCard) -> String {
        let (preprocessing, (window_len, window_offset)) = (card.preprocessing, get_window(card));
        let stored_size = self.add_constant(&[], vec![preprocessing.stored_size as f32]);
        let resized_length = match preprocessing.resize {
            ResizeMode::Squash => stored_size.clone(),
            ResizeMode::Crop => {
                let product = self.add_node("Mul", &[length, &stored_size]);
                let quotient = self.add_node("Div", &[&product, shorter_length]);
                self.add_node("Floor", &[&quotient])
            }
        };
        // Where the stored square starts in the resized axis. `Round` takes ties to even, as torchvision's crop does.
        let margin = self.add_scalar_node("Sub", &resized_length, preprocessing.crop_size as f32);
        let half_margin = self.add_scalar_node("Div", &margin, 2.0);
        let crop_start = self.add_node("Round", &[&half_margin]);
        let crop_offset = preprocessing.compute_crop_offset(preprocessing.stored_size);
        let start = self.add_scalar_node("Sub", &crop_start, crop_offset as f32);
        let last_start = self.add_node("Sub", &[&resized_length, &stored_size]);
        let start = self.add_node("Min", &[&start, &last_start]);

        let positions = (0..window_len).map(|index| (window_offset + index) as f32 + 0.5).collect();
        let positions = self.add_constant(&[window_len, 1], positions);
        let positions = self.add_node("Add", &[&positions, &start]);
        let scale = self.add_node("Div", &[length, &resized_length]);
        let centres = self.add_node("Mul", &[&positions, &scale]);
        let [first, step] = [0.5, 1.0].map(|value| self.add_constant(&[], vec![value]));
        let sources = self.add_node("Range", &[&first, length, &step]);
        let offsets = self.add_node("Sub", &[&sources, &centres]);
        let offsets = self.add_node("Abs", &[&offsets]);
        let support_scale = self.add_scalar_node("Max", &scale, 1.0);
        let distances = self.add_node("Div", &[&offsets, &support_scale]);
        let weights = self.add_filter(preprocessing.filter, &distances);
        let axes = self.add_integers(&[1], &[1]);
        let totals = self.add_node("ReduceSum", &[&weights, &axes]);
        self.add_node("Div", &[&weights, &totals])
    }

    /// A multiple of the filter's kernel at `distances`, which are not negative.
    fn add_filter(&mut self, filter: Filter, distances: &str) -> String {
        match filter {
            Filter::Bilinear => self.add_ramp(distances, 1.0),
            Filter::Bicubic => {
                // Twice the Catmull-Rom kernel is `(2 - 4 near) near^2 + (far - 1) far^2`.
                let [near, far] = [1.0, 2.0].map(|support| self.add_ramp(distances, support));
                let [near, far] = [(near, -4.0, 2.0), (far, 1.0, -1.0)].map(|(ramp, cubic, quadratic)| {
                    let x = self.add_scalar_node("Mul", &ramp, cubic);
                    let x = self.add_scalar_node("Add", &x, quadratic);
                    let x = self.add_node("Mul", &[&x, &ramp]);
                    self.add_node("Mul", &[&x, &ramp])
                });
                self.add_node("Add", &[&near, &far])
            }
            Filter::Lanczos => {
                // The kernel is 0 at a distance of 3, and has no pole at 0.
                let x = self.add_scalar_node("Min", distances, 3.0);
                let x = self.add_scalar_node("Max", &x, 1e-4);
                let [narrow, wide] = [PI, PI / 3.0].map(|frequency| {
                    let angle = self.add_scalar_node("Mul", &x, frequency);
                    let sine = self.add_node("Sin", &[&angle]);
                    self.add_node("Div", &[&sine, &angle])
                });
                self.add_node("Mul", &[&narrow, &wide])
            }
        }
    }

    /// `max(0, support - x)`.
    fn add_ramp(&mut self, x: &str, support: f32) -> String {
        let support = self.add_constant(&[], vec![support]);
        let difference = self.add_node("Sub", &[&support, x]);
        self.add_node("Relu", &[&difference])
    }
}

/// The length and the offset of the part of the stored square's axes that the input depends on.
fn get_window(ModelCard { preprocessing, size, .. }: &ModelCard) -> (usize, usize) {
    match preprocessing.crop_size == *size {
        true => (*size, preprocessing.compute_crop_offset(preprocessing.stored_size)),
        false => (preprocessing.stored_size, 0),
    }
}
