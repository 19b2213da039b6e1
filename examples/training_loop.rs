//! Trains a ResNet-20 with plain SGD in a Burn training loop. Pass `cifar10` for the real data set.

use cifar::burn::module::{Module, ModuleMapper, Param};
use cifar::burn::nn::loss::CrossEntropyLossConfig;
use cifar::burn::tensor::{Gradients, Tensor};
use cifar::{DataLoader, Settings, Split, nn::Network};

const LEARNING_RATE: f64 = 0.1;

/// One step of SGD. With Burn's `optim` feature, its own optimisers do this.
struct SgdStep(Gradients);

impl ModuleMapper for SgdStep {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|tensor| match tensor.grad(&self.0) {
            Some(gradient) => (tensor.without_autodiff() - gradient * LEARNING_RATE).autodiff().require_grad(),
            None => tensor,
        })
    }
}

fn main() -> anyhow::Result<()> {
    let source = std::env::args().nth(1).unwrap_or("shapes".into());
    let settings = Settings::preset("resnet20")?.set("data.source", &source)?.set("train.batch_size", "32")?;
    let loader = DataLoader::new(&settings)?;
    let mut network = Network::new(&settings, loader.classes().len())?.train();
    let loss_function = CrossEntropyLossConfig::new().init(&network.device().autodiff());
    for epoch in 0..3 {
        for batch in loader.iter_epoch(epoch) {
            let logits = network.forward(batch.images)?;
            let labels = batch.labels.to_device(&logits.device());
            network = network.map(&mut SgdStep(loss_function.forward(logits, labels).backward()));
        }
        let (eval_network, mut correct_count, mut image_count) = (network.valid(), 0, 0);
        for batch in loader.iter_split(Split::Test) {
            image_count += batch.labels.dims()[0];
            let predictions = eval_network.forward(batch.images)?.argmax(1).flatten(0, 1);
            correct_count += predictions.equal(batch.labels).int().sum().into_scalar::<i64>();
        }
        println!("epoch {}: {correct_count} of {image_count} test images correct", epoch + 1);
    }
    Ok(())
}
