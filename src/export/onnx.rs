//! ONNX export: a single view, with normalisation and calibration inside.

use super::proto::*;
use crate::config::ResizeMode;
use crate::dataset::Preprocessing;
use crate::graph::{self, Activation, Affine, NORM_EPSILON, Op, PoolKind, Window};
use crate::model::{Array, Weights};
use crate::run::{ModelCard, ModelFile};
use prost::Message;
use serde_json::json;

const IR_VERSION: i64 = 7;
const OPERATOR_SET: i64 = 13;
const INPUT: &str = "image";
const OUTPUT: &str = "probabilities";

/// With `is_any_size`, the input has any height and width, and the graph resizes and crops it.
pub fn to_onnx(ModelFile { card, weights }: &ModelFile, is_any_size: bool) -> Vec<u8> {
    let classes = card.classes.len();
    let [height, width] =
        if is_any_size { ["height", "width"].map(create_free_dimension) } else { [card.size; 2].map(create_dimension) };
    let mut graph = Graph {
        name: "cifar".into(),
        input: vec![describe_batched_tensor(INPUT, vec![create_dimension(3), height, width])],
        output: vec![describe_batched_tensor(OUTPUT, vec![create_dimension(classes)])],
        ..Graph::default()
    };
    let [mean, std] =
        [card.normalisation.mean, card.normalisation.std].map(|values| graph.add_constant(&[3, 1, 1], values.into()));
    let images = if is_any_size { graph.add_preprocessing(INPUT, card) } else { INPUT.into() };
    let centred = graph.add_node("Sub", &[&images, &mean]);
    let normalised = graph.add_node("Div", &[&centred, &std]);
    let logits = graph.add_network(&card.architecture.build_graph(classes), weights, normalised, card.size);
    let logits = graph.add_scalar_node("Div", &logits, card.temperature(false) as f32);
    graph.node.push(Node {
        input: vec![logits],
        output: OUTPUT.into(),
        op_type: "Softmax".into(),
        attribute: Vec::new(),
    });

    let mut preprocessing = json!(card.preprocessing);
    preprocessing["size"] = card.size.into();
    preprocessing["is_inside_graph"] = is_any_size.into();
    preprocessing["description"] = describe_preprocessing(card).into();
    let model = Model {
        ir_version: IR_VERSION,
        producer_name: "cifar".into(),
        graph,
        opset_import: OperatorSet { version: OPERATOR_SET },
        metadata_props: [("classes", json!(card.classes)), ("preprocessing", preprocessing)]
            .map(|(key, value)| Entry { key: key.into(), value: value.to_string() })
            .into(),
    };
    model.encode_to_vec()
}

/// How an image becomes the network's input, in Pillow's terms.
pub fn describe_preprocessing(card: &ModelCard) -> String {
    let Preprocessing { filter, resize, stored_size, crop_size, .. } = card.preprocessing;
    let target = match resize {
        ResizeMode::Squash => format!("to {stored_size} x {stored_size}"),
        ResizeMode::Crop => format!("the shorter side to {stored_size}"),
    };
    let is_cropped = resize == ResizeMode::Crop || crop_size < stored_size;
    let steps = [
        Some(format!("resize {target} with Pillow's anti-aliased {filter:?} filter")),
        is_cropped.then(|| format!("crop the central {crop_size} x {crop_size}")),
        (crop_size != card.size).then(|| format!("resize bilinearly to {0} x {0}", card.size)),
    ];
    steps.into_iter().flatten().collect::<Vec<_>>().join(", then ")
}

/// Each method adds to the graph and returns the name of its result.
impl Graph {
    /// Returns the logits of `images`, which are `size` pixels a side.
    fn add_network(&mut self, network: &graph::Graph, weights: &Weights, images: String, size: usize) -> String {
        let (shapes, get_param) = (network.infer_shapes(size), |id| &weights[&network.param(id).name]);
        let mut maps = vec![images];
        for op in &network.nodes {
            maps.push(match *op {
                Op::Conv2d(conv) => {
                    let weight = self.add_array(&get_param(conv.weight).move_last_axis_first());
                    let x = self.add_node_with_attributes(
                        "Conv",
                        &[&maps[conv.input.0], &weight],
                        describe_window(conv.window),
                    );
                    let pool = describe_window(Window::FUSED_MAX_POOL);
                    if conv.fused_max_pool { self.add_node_with_attributes("MaxPool", &[&x], pool) } else { x }
                }
                Op::Pointwise(pointwise) => {
                    let mut x = self.add_affine(network, weights, pointwise.affine, &maps[pointwise.input.0]);
                    if let Some(residual) = pointwise.residual {
                        x = self.add_node("Add", &[&x, &maps[residual.0]]);
                    }
                    pointwise.activation.map(|function| self.add_activation(function, &x)).unwrap_or(x)
                }
                Op::MaxPool2d { input, window } => {
                    self.add_node_with_attributes("MaxPool", &[&maps[input.0]], describe_window(window))
                }
                Op::Subsample { input, stride, out_channels } => {
                    let x = self.add_node_with_attributes(
                        "MaxPool",
                        &[&maps[input.0]],
                        describe_window(Window::padded(1, stride)),
                    );
                    let appended_channels = (out_channels - shapes[input.0].channels) as i64;
                    let pads = self.add_integers(&[8], &[0, 0, 0, 0, 0, appended_channels, 0, 0]);
                    self.add_node("Pad", &[&x, &pads])
                }
            });
        }

        let head = network.head;
        let pool = if head.pool == PoolKind::Max { "GlobalMaxPool" } else { "GlobalAveragePool" };
        let pooled = self.add_node(pool, &[&maps[head.input.0]]);
        let (features, weight) = (self.add_node("Flatten", &[&pooled]), self.add_array(get_param(head.weight)));
        let product = self.add_node("MatMul", &[&features, &weight]);
        let logits = self.add_scalar_node("Div", &product, head.divisor);
        let Some(bias) = head.bias else { return logits };
        let bias = self.add_array(get_param(bias));
        self.add_node("Add", &[&logits, &bias])
    }

    fn add_affine(&mut self, network: &graph::Graph, weights: &Weights, affine: Affine, x: &str) -> String {
        let get_param = |id| &weights[&network.param(id).name];
        match affine {
            Affine::Identity => x.into(),
            Affine::Bias(bias) => {
                let bias = &get_param(bias).values;
                let bias = self.add_constant(&[bias.len(), 1, 1], bias.clone());
                self.add_node("Add", &[x, &bias])
            }
            Affine::BatchNorm(norm) => {
                let arrays = super::collect_norm_tensors(network, weights, norm);
                let [scale, bias, mean, variance] = arrays.map(|array| self.add_array(&array));
                let epsilon = Attribute {
                    name: "epsilon".into(),
                    f: Some(NORM_EPSILON),
                    kind: ATTRIBUTE_FLOAT,
                    ..Attribute::default()
                };
                self.add_node_with_attributes(
                    "BatchNormalization",
                    &[x, &scale, &bias, &mean, &variance],
                    vec![epsilon],
                )
            }
        }
    }

    pub(super) fn add_integers(&mut self, shape: &[i64], values: &[i64]) -> String {
        let name = format!("constant{}", self.initializer.len());
        let (dims, int64_data) = (shape.into(), values.into());
        self.initializer.push(Tensor {
            dims,
            data_type: INT64,
            float_data: Vec::new(),
            int64_data,
            name: name.clone(),
        });
        name
    }

    pub(super) fn add_constant(&mut self, shape: &[usize], values: Vec<f32>) -> String {
        let name = format!("constant{}", self.initializer.len());
        self.initializer.push(Tensor {
            dims: shape.iter().map(|&len| len as i64).collect(),
            data_type: FLOAT,
            float_data: values,
            int64_data: Vec::new(),
            name: name.clone(),
        });
        name
    }

    fn add_array(&mut self, array: &Array) -> String {
        self.add_constant(&array.shape, array.values.clone())
    }

    pub(super) fn add_node(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.add_node_with_attributes(operator, inputs, Vec::new())
    }

    pub(super) fn add_node_with_attributes(
        &mut self,
        operator: &str,
        inputs: &[&str],
        attribute: Vec<Attribute>,
    ) -> String {
        let output = format!("{operator}{}", self.node.len());
        self.node.push(Node {
            input: inputs.iter().map(|&input| input.into()).collect(),
            output: output.clone(),
            op_type: operator.into(),
            attribute,
        });
        output
    }

    pub(super) fn add_scalar_node(&mut self, operator: &str, x: &str, scalar: f32) -> String {
        let scalar = self.add_constant(&[], vec![scalar]);
        self.add_node(operator, &[x, &scalar])
    }

    fn add_activation(&mut self, function: Activation, x: &str) -> String {
        let gate = match function {
            Activation::Relu => return self.add_node("Relu", &[x]),
            Activation::Silu => self.add_node("Sigmoid", &[x]),
            Activation::Gelu => {
                let scaled = self.add_scalar_node("Div", x, std::f32::consts::SQRT_2);
                let erf = self.add_node("Erf", &[&scaled]);
                let shifted = self.add_scalar_node("Add", &erf, 1.0);
                self.add_scalar_node("Mul", &shifted, 0.5)
            }
        };
        self.add_node("Mul", &[x, &gate])
    }
}

fn describe_window(Window { kernel_size, stride, padding }: Window) -> Vec<Attribute> {
    vec![
        create_ints_attribute("kernel_shape", &[kernel_size as i64; 2]),
        create_ints_attribute("strides", &[stride as i64; 2]),
        create_ints_attribute("pads", &[padding as i64; 4]),
    ]
}

fn create_ints_attribute(name: &str, values: &[i64]) -> Attribute {
    Attribute { name: name.into(), ints: values.into(), kind: ATTRIBUTE_INTS, ..Attribute::default() }
}

pub(super) fn create_int_attribute(name: &str, value: i64) -> Attribute {
    Attribute { name: name.into(), i: Some(value), kind: ATTRIBUTE_INT, ..Attribute::default() }
}

fn create_dimension(len: usize) -> Dimension {
    Dimension { dim_value: Some(len as i64), dim_param: None }
}

fn create_free_dimension(name: &str) -> Dimension {
    Dimension { dim_value: None, dim_param: Some(name.into()) }
}

/// A float tensor with a free first dimension.
fn describe_batched_tensor(name: &str, dimensions: Vec<Dimension>) -> ValueInfo {
    let dim = [create_free_dimension("N")].into_iter().chain(dimensions).collect();
    ValueInfo { name: name.into(), kind: Type { tensor_type: TensorType { elem_type: FLOAT, shape: Shape { dim } } } }
}
