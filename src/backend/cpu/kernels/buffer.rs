//! Scratch memory that is reused from step to step.

use bytemuck::Pod;
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// Page-aligned bytes that can be viewed as any vector type. What a view holds is unspecified
/// until it is written.
#[derive(Debug, Default)]
pub struct Buffer(Option<MmapMut>);

impl Buffer {
    /// The first `len` values. Growing the buffer loses its contents.
    pub fn reserve<T: Pod>(&mut self, len: usize) -> &mut [T] {
        let bytes = len * size_of::<T>();
        self.0.take_if(|map| map.len() < bytes);
        bytemuck::cast_slice_mut(&mut self.0.get_or_insert_with(|| allocate(bytes))[..bytes])
    }

    /// Everything that the buffer holds.
    pub fn view<T: Pod>(&self) -> &[T] {
        self.0.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

fn allocate(bytes: usize) -> MmapMut {
    // Zeroing a huge page costs about as much as faulting in an eighth of it page by page.
    let page = if bytes < HUGE_PAGE / 8 { 4096 } else { HUGE_PAGE };
    let len = bytes.max(1).next_multiple_of(page);
    let map =
        MmapMut::map_anon(len).unwrap_or_else(|error| panic!("out of memory while reserving {len} bytes: {error}"));
    // Only a hint, so a kernel without huge pages may refuse it.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    map
}
