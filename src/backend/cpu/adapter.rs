//! The only file that uses burn-ndarray: borrow a slice, wrap a `Vec`.
#![allow(deprecated)]

use burn::tensor::Shape;
use burn_ndarray::{NdArray, NdArrayTensor};
use std::borrow::Cow;

pub type CpuBackend = NdArray;
pub type Primitive = NdArrayTensor;

/// The values in row-major order; copied only if the tensor is strided.
pub fn values(tensor: &Primitive) -> Cow<'_, [f32]> {
    let NdArrayTensor::F32(storage) = tensor else { unreachable!("the network computes in f32") };
    let view = storage.view();
    view.to_slice().map_or_else(|| view.iter().copied().collect(), Cow::Borrowed)
}

/// Burn's own way in, through `TensorData`, checks every value.
pub fn wrap(values: Vec<f32>, shape: impl Into<Shape>) -> Primitive {
    ndarray::ArrayD::from_shape_vec(shape.into().to_vec(), values)
        .expect("the values fill the shape")
        .into_shared()
        .into()
}

/// The values in row-major order; copied only if the tensor is strided or another tensor shares them.
pub fn into_values(tensor: Primitive) -> Vec<f32> {
    let NdArrayTensor::F32(storage) = tensor else { unreachable!("the network computes in f32") };
    let array = storage.into_shared().into_owned();
    if !array.is_standard_layout() {
        return array.iter().copied().collect();
    }
    let len = array.len();
    let (mut values, offset) = array.into_raw_vec_and_offset();
    values.drain(..offset.unwrap_or(0));
    values.truncate(len);
    values
}
