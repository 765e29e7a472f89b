//! A view of one linear-attention layer's slots.

use std::marker::PhantomData;
use std::ptr;

use crate::buffer::Region;
use crate::error::check;
use crate::ffi::{int, struct_size};
use crate::{Backend, BufferMut, Error, Result, sys};

/// The memory and shape of a [`State`]. Strides count elements, and a part whose strides are all 0
/// is packed.
#[derive(Debug, Default)]
pub struct StateDesc<'a> {
    /// Slots in the state.
    pub num_slots: usize,
    /// Slots below it are skipped, as negative ones always are.
    pub first_slot: usize,
    /// Value heads.
    pub v_heads: usize,
    /// Values in a head of q and k.
    pub dim_k: usize,
    /// Values in a head of v. 0: `dim_k`.
    pub dim_v: usize,
    /// `[num_slots, v_heads, dim_v, dim_k]`. A head is packed.
    pub recurrent: BufferMut<'a>,
    /// Between the slots of `recurrent`.
    pub recurrent_slot_stride: i64,
    /// Between its heads.
    pub recurrent_head_stride: i64,
    /// Optional `[num_slots, conv_rows, conv_channels]`: the last inputs, oldest first.
    pub conv: BufferMut<'a>,
    /// 0: 3. Drafts in columns need 2 + `max_draft_len`.
    pub conv_rows: usize,
    /// All of q, k and v.
    pub conv_channels: usize,
    /// Between the slots of `conv`.
    pub conv_slot_stride: i64,
    /// Between its rows.
    pub conv_row_stride: i64,
    /// Between its channels.
    pub conv_channel_stride: i64,
}

impl StateDesc<'_> {
    fn lower(&self, backend: &Backend) -> Result<sys::attn_state_desc> {
        let part = |name: &str, region: Region| {
            if region.strides != Default::default() {
                return Err(Error::invalid(format!("{name} takes its strides from the StateDesc")));
            }
            backend.array(name, region, None)
        };
        let recurrent = part("recurrent", self.recurrent.0)?;
        let conv = part("conv", self.conv.0)?;
        Ok(sys::attn_state_desc {
            struct_size: struct_size::<sys::attn_state_desc>(),
            num_slots: int("num_slots", self.num_slots)?,
            first_slot: int("first_slot", self.first_slot)?,
            v_heads: int("v_heads", self.v_heads)?,
            dim_k: int("dim_k", self.dim_k)?,
            dim_v: int("dim_v", self.dim_v)?,
            recurrent: recurrent.ptr,
            recurrent_bytes: recurrent.bytes,
            recurrent_dtype: recurrent.raw_dtype(),
            recurrent_slot_stride: self.recurrent_slot_stride,
            recurrent_head_stride: self.recurrent_head_stride,
            conv: conv.ptr,
            conv_bytes: conv.bytes,
            conv_dtype: conv.raw_dtype(),
            conv_rows: int("conv_rows", self.conv_rows)?,
            conv_channels: int("conv_channels", self.conv_channels)?,
            conv_slot_stride: self.conv_slot_stride,
            conv_row_stride: self.conv_row_stride,
            conv_channel_stride: self.conv_channel_stride,
        })
    }
}

/// What a linear-attention layer remembers of its requests. It borrows that memory, and is `Send`
/// and `Sync`.
#[derive(Debug)]
pub struct State<'a> {
    pub(crate) raw: *mut sys::attn_state,
    borrowed: PhantomData<BufferMut<'a>>,
}

// SAFETY: threads may share the handle, and its memory is used only through `&mut self`.
unsafe impl Send for State<'_> {}
// SAFETY: as above.
unsafe impl Sync for State<'_> {}

impl Backend {
    /// Makes a view of the caller's slots, which stay borrowed while it lives.
    pub fn state<'a>(&self, desc: StateDesc<'a>) -> Result<State<'a>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the buffers are checked, and borrowed for as long as the state lives.
        check(unsafe { sys::attn_state_create(self.raw(), &desc.lower(self)?, &mut raw) })?;
        Ok(State { raw, borrowed: PhantomData })
    }
}

impl Drop for State<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { sys::attn_state_destroy(self.raw) };
    }
}
