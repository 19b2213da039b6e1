//! Bounds checking for tests and diagnosis: rewrites a kernel's IR so that it reports any index that
//! is out of range, in a buffer, in shared memory or in a local array.

use cubecl::frontend::buffer_len::expand_buffer_length_native;
use cubecl::ir::dialect::memory::IndexOp;
use cubecl::ir::pliron::irbuild::{inserter::IRInserter, listener::DummyListener};
use cubecl::ir::prelude::{Op, Operation, Typed, Value, visit_all_ops_of_type};
use cubecl::ir::types::{ArrayType, PointerType};
use cubecl::prelude::*;

type Inserter = IRInserter<DummyListener>;

/// `violation[0]` is set to 1 by any out-of-range index. Without the buffer the kernel is left unchanged.
#[derive(CubeLaunch, CubeType)]
pub struct BoundsCheck {
    violation: ComptimeOption<Box<[u32]>>,
}

#[cube]
impl BoundsCheck {
    /// Must be a kernel's last statement: it instruments the code before it.
    pub fn instrument_kernel(&mut self) {
        #[comptime]
        match &mut self.violation {
            ComptimeOption::Some(violation) => {
                if insert_checks() != 0 {
                    violation[0] = 1u32;
                }
            }
            ComptimeOption::None => {}
        }
    }
}

/// Replaces an out-of-range `index` with 0, and counts it.
#[cube]
fn check_index(index: usize, len: usize, violation_count: &mut u32) -> usize {
    *violation_count += u32::cast_from(index >= len);
    select(index < len, index, 0usize)
}

#[cube]
fn create_counter() -> u32 {
    0u32.runtime()
}

/// Routes every indexing operation so far through [`check_index`]. Returns this thread's count of violations.
#[cube]
fn insert_checks() -> u32 {
    intrinsic!(|scope| {
        let function = scope.state().entry_func;
        let mut accesses = Vec::new();
        visit_all_ops_of_type::<IndexOp, _>(scope.ctx(), &mut accesses, function.get_operation(), |_, found, op| {
            found.push(op);
        });
        let mut inserter = Inserter::new_at_block_start(function.get_entry_block(scope.ctx()));
        let prologue = Scope::from_context_and_inserter(scope.ctx_mut(), &mut inserter);
        let mut violation_count = create_counter::expand(&prologue).into_mut(&prologue);
        for access in accesses {
            let (base, index) = (access.base(scope.ctx()), access.index(scope.ctx()));
            let mut inserter = Inserter::new_before_operation(access.get_operation());
            let local = Scope::from_context_and_inserter(scope.ctx_mut(), &mut inserter);
            let len = match get_array_len(&local, base) {
                Some(len) => NativeExpand::from_lit(&local, len),
                None => expand_buffer_length_native(&local, base).into(),
            };
            let checked = check_index::expand(&local, index.into(), len, &mut violation_count).read_value(&local);
            Operation::replace_operand(access.get_operation(), scope.ctx(), 1, checked);
        }
        violation_count.read_value(scope).into()
    })
}

/// The length of the shared or local array that `pointer` addresses; `None` for a buffer.
fn get_array_len(scope: &Scope, pointer: Value) -> Option<usize> {
    let context = scope.ctx();
    let pointee = pointer.get_type(context).deref(context).downcast_ref::<PointerType>()?.inner;
    pointee.deref(context).downcast_ref::<ArrayType>().map(|array| array.length)
}
