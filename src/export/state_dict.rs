//! A PyTorch state dict as safetensors, with torchvision's tensor names and layouts.
//!
//! The metadata key `cifar_export` describes the network as JSON, from which `examples/pytorch_model.py` builds it.

use crate::graph::{Affine, Graph, Op, ParamId, PoolKind, Window};
use crate::model::{Array, Weights};
use crate::run::{EXPORT_METADATA_KEY, ModelFile};
use anyhow::Result;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::{Value as Json, json};

pub fn to_state_dict(ModelFile { card, weights }: &ModelFile) -> Result<Vec<u8>> {
    let graph = card.architecture.build_graph(card.classes.len());
    let mut builder = StateDictBuilder { graph: &graph, weights, tensors: Weights::new(), norm_modules: Vec::new() };
    let nodes: Vec<_> = graph.nodes.iter().map(|op| builder.add_node(op)).collect();
    let description = json!({
        "architecture": card.architecture.name,
        "classes": card.classes,
        "size": card.size,
        "mean": card.normalisation.mean,
        "std": card.normalisation.std,
        "temperature": card.temperature(false),
        "preprocessing": card.preprocessing,
        "card": card,
        "nodes": nodes,
        "head": builder.add_head(),
    });

    let floats = builder.tensors.iter().map(|(name, Array { shape, values })| {
        Ok((name.clone(), TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?))
    });
    let counters = builder
        .norm_modules
        .iter()
        .map(|module| Ok((format!("{module}.num_batches_tracked"), TensorView::new(Dtype::I64, Vec::new(), &[0; 8])?)));
    let views: Vec<_> = floats.chain(counters).collect::<Result<_>>()?;
    Ok(safetensors::serialize(views, Some([(EXPORT_METADATA_KEY.into(), description.to_string())].into()))?)
}

/// Whether `bytes` are a file that [`to_state_dict`] wrote.
pub fn is_exported_state_dict(bytes: &[u8]) -> bool {
    SafeTensors::read_metadata(bytes)
        .is_ok_and(|(_, header)| header.metadata().as_ref().is_some_and(|keys| keys.contains_key(EXPORT_METADATA_KEY)))
}

/// Each method adds one layer's tensors, and returns its description.
struct StateDictBuilder<'a> {
    graph: &'a Graph,
    weights: &'a Weights,
    tensors: Weights,
    norm_modules: Vec<String>,
}

impl StateDictBuilder<'_> {
    fn get_param(&self, id: ParamId) -> Array {
        self.weights[&self.graph.param(id).name].clone()
    }

    /// An airbench unit stores a convolution and a batch norm under one name, so each becomes its `submodule`.
    fn get_module_name(&self, id: ParamId, submodule: &str) -> String {
        let layer = self.graph.param(id).get_layer_name();
        if layer.starts_with("units.") { format!("{layer}.{submodule}") } else { layer.into() }
    }

    fn add_node(&mut self, op: &Op) -> Json {
        let describe_window = |window: Window| json!([window.kernel_size, window.stride, window.padding]);
        let mut node = match *op {
            Op::Conv2d(conv) => {
                let module = self.get_module_name(conv.weight, "conv");
                self.tensors.insert(format!("{module}.weight"), self.get_param(conv.weight).move_last_axis_first());
                let pool = conv.fused_max_pool.then(|| describe_window(Window::FUSED_MAX_POOL));
                json!({ "conv": module, "window": describe_window(conv.window), "max_pool": pool })
            }
            Op::Pointwise(pointwise) => {
                let mut node = self.add_affine(pointwise.affine);
                node["residual"] = json!(pointwise.residual.map(|residual| residual.0));
                node["activation"] = json!(pointwise.activation);
                node
            }
            Op::MaxPool2d { window, .. } => json!({ "max_pool": describe_window(window) }),
            Op::Subsample { stride, out_channels, .. } => json!({ "subsample": [stride, out_channels] }),
        };
        node["input"] = json!(op.inputs().next().map(|input| input.0));
        node
    }

    fn add_affine(&mut self, affine: Affine) -> Json {
        match affine {
            Affine::Identity => json!({}),
            Affine::Bias(bias) => {
                let module = self.get_module_name(bias, "conv");
                self.tensors.insert(format!("{module}.bias"), self.get_param(bias));
                json!({ "bias": module })
            }
            Affine::BatchNorm(norm) => {
                let module = self.get_module_name(norm.bias, "bn");
                let arrays = super::collect_norm_tensors(self.graph, self.weights, norm);
                let names = ["weight", "bias", "running_mean", "running_var"].map(|name| format!("{module}.{name}"));
                self.tensors.extend(names.into_iter().zip(arrays));
                self.norm_modules.push(module.clone());
                json!({ "batch_norm": module })
            }
        }
    }

    fn add_head(&mut self) -> Json {
        let head = self.graph.head;
        let mut weight = self.get_param(head.weight).move_last_axis_first();
        weight.values.iter_mut().for_each(|value| *value /= head.divisor);
        self.tensors.insert("fc.weight".into(), weight);
        self.tensors.extend(head.bias.map(|bias| ("fc.bias".into(), self.get_param(bias))));
        json!({ "input": head.input.0, "pool": if head.pool == PoolKind::Max { "max" } else { "average" } })
    }
}
