//! The library, from outside the crate, against the program.

use crate::support::*;
use cifar::burn::module::Module;
use cifar::burn::tensor::Tensor;
use cifar::nn::{Activation, FeatureMap, GraphBuilder, Network};
use cifar::{EpochReport, Interrupted, LabelledImages, Model, Observer, Pixels, Settings, Split, Trainer};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

fn get_pixels(image: &image::RgbImage) -> Pixels<'_> {
    Pixels { width: image.width(), height: image.height(), rgb: image }
}

fn read_values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().iter::<f32>().collect()
}

#[derive(Default)]
struct Recorder {
    epochs: Mutex<Vec<usize>>,
    step_count: AtomicUsize,
    last_step: Option<usize>,
}

impl Observer for Recorder {
    fn on_epoch(&self, report: EpochReport) {
        self.epochs.lock().unwrap().push(report.epoch);
    }

    fn should_stop(&self) -> bool {
        Some(self.step_count.fetch_add(1, Relaxed) + 1) == self.last_step
    }
}

#[test]
fn a_cancelled_run_on_images_in_memory_resumes_to_the_same_bytes() {
    let (directory, mut images) = (TestDirectory::new(), LabelledImages::default());
    for index in 0..200 {
        let image = generate_image(index % 2 * 8, index as u64);
        images.push(get_pixels(&image), ["a", "b"][index % 2], Split::Train).unwrap();
    }
    let changes = [("model.widths", "[16, 16]"), ("data.size", "12"), ("train.epochs", "4")];
    let settings = changes.iter().fold(Settings::default(), |settings, (key, value)| settings.set(key, value).unwrap());
    let train = |run, recorder: &Recorder| {
        let trainer = Trainer::new(&settings).backend(cifar::BackendChoice::Cpu);
        trainer.images(&images).observer(recorder).train(directory.path(run))
    };
    let recorder = Recorder::default();
    assert!(train("whole", &recorder).unwrap().accuracy_tta > 0.9);
    assert_eq!(*recorder.epochs.lock().unwrap(), [1, 2, 3, 4]);

    let error = train("cancelled", &Recorder { last_step: Some(7), ..Recorder::default() }).unwrap_err();
    assert_eq!(error.downcast_ref::<Interrupted>().unwrap().step, 7);
    train("cancelled", &Recorder::default()).unwrap();
    assert!(directory.read("whole/model.safetensors") == directory.read("cancelled/model.safetensors"));
    directory.run("eval --run whole").assert_exit_code(2).assert_stderr_contains(&["in a program's memory", "--data"]);
}

#[test]
fn a_model_evaluates_classifies_and_exports_as_the_program_does() {
    let directory = TestDirectory::new();
    directory.copy_fixture("run", &["model.safetensors"]);
    let (model, image) = (Model::open(directory.path("run")).unwrap(), generate_image(5, 0));
    let run = |command: &str| directory.run_successfully(&format!("{command} --run run/model.safetensors"));

    let (expected, actual) = (run("eval --json").parse_json(), model.evaluate("shapes", None).unwrap());
    assert_eq!((get_number(&expected["accuracy_tta"]), actual.image_count), (actual.accuracy, 500));

    directory.save_image("image.png", image.clone());
    let expected = run("predict image.png --format jsonl").parse_json();
    let actual = model.classify_file(directory.path("image.png")).unwrap();
    assert_eq!(expected["label"], actual[0].label);
    assert!((get_number(&expected["confidence"]) - actual[0].confidence).abs() < 1e-6);
    assert_eq!(actual, model.classify(&[get_pixels(&image)]).unwrap()[0]);
    assert!(model.classify_file(directory.path("run")).is_err());

    run("predict image.png --embeddings features.npy");
    let features = model.compute_embeddings(&[get_pixels(&image)]).unwrap().remove(0);
    assert!(directory.read("features.npy").ends_with(&Vec::from_iter(features.iter().flat_map(|x| x.to_le_bytes()))));

    for (extension, bytes) in [("onnx", model.to_onnx()), ("safetensors", model.to_state_dict())] {
        run(&format!("export --output exported.{extension}"));
        assert!(directory.read(&format!("exported.{extension}")) == bytes.unwrap(), "{extension}");
    }

    let logits = model.to_network().forward(model.to_input(&[get_pixels(&image)]).unwrap()).unwrap();
    assert_eq!(read_values(logits), model.compute_logits(&[get_pixels(&image)]).unwrap()[0]);
}

fn build_residual_network() -> Network {
    let (mut net, x) = GraphBuilder::new();
    let x = net.conv2d(x, 8, 3, 1);
    let x = net.batch_norm(x, None, Some(Activation::Silu));
    let branch = net.conv2d(x, 8, 3, 1);
    let x = net.batch_norm(branch, Some(x), Some(Activation::Silu));
    net.finish(x, 3, 0).unwrap()
}

#[test]
fn a_gradient_through_the_network_matches_a_finite_difference_in_both_modes() {
    for network in [build_residual_network(), build_residual_network().train()] {
        let (mut random, device) = (fastrand::Rng::with_seed(0), network.device().autodiff());
        let values: Vec<f32> = (0..2 * 3 * 6 * 6).map(|_| random.f32()).collect();
        let images = Tensor::<1>::from_floats(values.as_slice(), &device).reshape([2, 3, 6, 6]);
        // The images are not a leaf of the autodiff graph. Only one of them is scaled, which batch norm cannot undo.
        let compute_loss = |scale: Tensor<1>| {
            let scales = Tensor::cat(vec![scale, Tensor::ones([1], &device)], 0).reshape([2, 1, 1, 1]);
            network.forward(images.clone() * scales).unwrap().slice([0..1, 0..1]).sum()
        };
        let scale = Tensor::from_floats([1.5], &device).require_grad();
        let actual = read_values(scale.grad(&compute_loss(scale.clone()).backward()).unwrap())[0];
        let [above, below] =
            [1.6, 1.4].map(|value| read_values(compute_loss(Tensor::from_floats([value], &device)))[0]);
        let expected = (above - below) / 0.2;
        // The central difference errs by about 1%, and bf16 kernels by about 0.002 in each loss.
        assert!((actual - expected).abs() < 0.03 * expected.abs() + 0.02, "{actual} and {expected}");
        assert!(actual != 0.0);
    }
}

#[test]
fn only_training_mode_updates_the_running_statistics() {
    let network = build_residual_network();
    let images = Tensor::<1>::from_floats([3.0, -1.0], &network.device()).reshape([2, 1, 1, 1]).expand([2, 3, 6, 6]);
    let infer = |network: &Network| read_values(network.valid().forward(images.clone()).unwrap());
    let before = infer(&network);
    network.forward(images.clone().autodiff()).unwrap().sum().backward();
    assert_eq!(infer(&network), before);
    let network = network.train();
    network.forward(images.clone()).unwrap().sum().backward();
    network.forward(images.clone()).unwrap().sum().backward();
    assert_ne!(infer(&network), before);
}

#[test]
fn an_invalid_graph_or_input_is_an_error() {
    let describe_error = |build: fn(&mut GraphBuilder, FeatureMap) -> FeatureMap, shape: [usize; 4]| {
        let (mut net, input) = GraphBuilder::new();
        let output = build(&mut net, input);
        let logits =
            net.finish(output, 2, 0).and_then(|network| network.forward(Tensor::zeros(shape, &network.device())));
        logits.unwrap_err().to_string()
    };
    let add_residual = |net: &mut GraphBuilder, x| {
        let strided = net.conv2d(x, 3, 3, 2);
        net.batch_norm(strided, Some(x), None)
    };
    let add_unused_operation = |net: &mut GraphBuilder, x| {
        net.conv2d(x, 4, 3, 1);
        x
    };
    assert!(describe_error(|net, x| net.conv2d(x, 4, 3, 0), [1, 3, 8, 8]).contains("operation 1 has stride = 0"));
    assert!(describe_error(add_unused_operation, [1, 3, 8, 8]).contains("operation 1"));
    assert!(describe_error(add_residual, [1, 3, 8, 8]).contains("a residual of size 8"));
    for shape in [[0, 3, 8, 8], [1, 1, 8, 8], [1, 3, 8, 9], [1, 3, 2, 2]] {
        assert!(describe_error(|net, x| net.max_pool2d(x, 3, 1), shape).contains("must be [batch, 3, size, size]"));
    }
}
