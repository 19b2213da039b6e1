//! Distributes jobs among threads so that results do not depend on the thread count.

use rayon::prelude::*;
use std::cell::Cell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// Set when a job panics, so that no other job waits for it.
#[derive(Default)]
pub struct AbortFlag(AtomicBool);

/// Sets the flag unless it is forgotten, that is, if the job unwinds.
struct AbortOnDrop<'a>(&'a AbortFlag);

impl Drop for AbortOnDrop<'_> {
    fn drop(&mut self) {
        self.0.0.store(true, Ordering::Relaxed);
    }
}

/// Assigns `jobs` round-robin to `chain_count` queues, and starts each queue's jobs in order. A worker
/// stays with one queue until it is empty, so data that the queue's jobs share stays in that core's cache.
/// If a job panics, the remaining jobs are skipped and the panic reaches the caller.
pub fn run_in_chains<W: Send, J: Send>(
    workers: &mut [W],
    chain_count: usize,
    jobs: impl Iterator<Item = J>,
    run_job: impl Fn(&mut W, J, &AbortFlag) + Sync,
) {
    let mut queues: Vec<_> = (0..chain_count).map(|_| VecDeque::new()).collect();
    jobs.enumerate().for_each(|(index, job)| queues[index % chain_count].push_back(job));
    let (queues, abort) = (Mutex::new(queues), AbortFlag::default());
    let pop_job = |chain: usize| {
        let mut queues = queues.lock().expect("popping a job does not panic");
        queues[chain].pop_front().or_else(|| queues.iter_mut().max_by_key(|queue| queue.len())?.pop_front())
    };
    workers.par_iter_mut().with_max_len(1).enumerate().for_each(|(index, worker)| {
        let guard = AbortOnDrop(&abort);
        while !abort.0.load(Ordering::Relaxed)
            && let Some(job) = pop_job(index % chain_count)
        {
            run_job(worker, job, &abort);
        }
        std::mem::forget(guard);
    });
}

/// Runs `tasks` on the whole pool if `is_parallel`, and otherwise in order on this thread.
pub fn run_tasks<T: Send>(is_parallel: bool, tasks: impl Iterator<Item = T>, run_task: impl Fn(T) + Sync) {
    match is_parallel {
        true => Vec::from_iter(tasks).into_par_iter().with_max_len(1).for_each(&run_task),
        false => tasks.for_each(run_task),
    }
}

/// A slice whose elements are divided among tasks in a pattern that subslices cannot express.
#[derive(Clone, Copy)]
pub struct SharedSlice<'a, T>(*mut [T], PhantomData<&'a mut [T]>);

// SAFETY: the only access is `as_cells`, whose contract excludes data races.
unsafe impl<T: Send + Sync> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self(values, PhantomData)
    }

    /// # Safety
    ///
    /// While the result is in use, no thread may access an element that another thread writes.
    pub unsafe fn as_cells(&self) -> &'a [Cell<T>] {
        // SAFETY: `Cell<T>` has the layout of `T`, and the slice is exclusively borrowed for `'a`.
        unsafe { &*(self.0 as *const [Cell<T>]) }
    }
}

/// A value that the jobs of one chain update in job order. With many such values the jobs form a
/// pipeline, and floating-point sums keep a fixed order without a copy for each thread.
#[repr(align(128))]
pub struct OrderedAccumulator<T> {
    next_sequence_number: AtomicUsize,
    value: Mutex<T>,
}

impl<T> OrderedAccumulator<T> {
    pub fn new(value: T) -> Self {
        Self { next_sequence_number: AtomicUsize::new(0), value: Mutex::new(value) }
    }

    /// Calls `update` after the updates with every lower `sequence_number`, or not at all once `abort` is set.
    #[inline(always)]
    pub fn update_in_order(&self, sequence_number: usize, abort: &AbortFlag, update: impl FnOnce(&mut T)) {
        while self.next_sequence_number.load(Ordering::Acquire) != sequence_number {
            if abort.0.load(Ordering::Relaxed) {
                return;
            }
            std::thread::yield_now();
        }
        update(&mut self.value.lock().expect("a panicking update admits no later one"));
        self.next_sequence_number.store(sequence_number + 1, Ordering::Release);
    }

    pub fn into_inner(self) -> T {
        self.value.into_inner().expect("a job's panic reaches the caller first")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;

    #[test]
    #[should_panic(expected = "job 0 failed")]
    fn a_panic_reaches_the_caller_while_a_later_job_waits() {
        let (accumulator, both_started) = (OrderedAccumulator::new(0), Barrier::new(2));
        rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap().install(|| {
            run_in_chains(&mut [(); 2], 1, 0..2, |(), job, abort| {
                both_started.wait();
                assert!(job != 0, "job 0 failed");
                accumulator.update_in_order(job, abort, |total| *total += 1);
            })
        });
    }
}
