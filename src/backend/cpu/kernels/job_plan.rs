//! Divides a convolution's batch into jobs.

/// The thread count that a batch should be able to occupy.
pub const TARGET_THREAD_COUNT: usize = 16;
/// Partial sums of the weight gradient. Two let two cores each keep their own in cache; more cores
/// share them as a pipeline, with a stage for each GEMM.
const MIN_CHAIN_COUNT: usize = 2;

/// How a batch is divided among threads. It depends on shapes alone.
#[derive(Clone, Copy)]
pub struct JobPlan {
    pub images_per_job: usize,
    /// Less than `images_per_job` if jobs run one at a time, and all threads share each stage: the
    /// transforms by tasks of this many images, and the GEMMs one to a task.
    pub images_per_task: usize,
}

impl JobPlan {
    /// Even jobs of at most `image_count` images, each run by one thread.
    pub fn independent(batch_size: usize, image_count: usize) -> Self {
        let images_per_job =
            batch_size.div_ceil(batch_size.div_ceil(image_count.max(1)).next_multiple_of(MIN_CHAIN_COUNT));
        Self { images_per_job, images_per_task: images_per_job }
    }

    /// Even jobs of at most about `image_count` images, each run by all threads.
    pub fn cooperative(batch_size: usize, image_count: usize, images_per_task: usize) -> Self {
        let images_per_job = batch_size.div_ceil(batch_size.div_ceil(image_count.max(1)));
        Self { images_per_job: images_per_job.max(images_per_task + 1), images_per_task }
    }

    pub fn is_cooperative(self) -> bool {
        self.images_per_task < self.images_per_job
    }

    /// The partial sums of a weight gradient of `gemm_count` matrices.
    pub fn count_chains(self, job_count: usize, gemm_count: usize) -> usize {
        // A chain of one job would only be written and read back.
        let max_count = if self.is_cooperative() { 1 } else { job_count.div_ceil(2) };
        TARGET_THREAD_COUNT.div_ceil(gemm_count).max(MIN_CHAIN_COUNT).min(max_count)
    }

    pub fn count_tasks(self) -> usize {
        self.images_per_job.div_ceil(self.images_per_task)
    }
}
