//! Merging partial results by their LSE.

use crate::DType::F32;
use crate::error::check;
use crate::ffi::{int, struct_size};
use crate::{Backend, Buffer, BufferMut, Result, Stream, sys};

/// The most partial results that one merge takes.
pub const MAX_PARTIALS: usize = sys::ATTN_MAX_PARTIALS as usize;

/// Attention over some of the keys.
#[derive(Clone, Copy, Debug, Default)]
pub struct Partial<'a> {
    /// `[num_tokens, heads, dim]`.
    pub out: Buffer<'a>,
    /// `[num_tokens, heads]`. A row whose LSE is infinite is empty.
    pub lse: Buffer<'a>,
}

impl Partial<'_> {
    pub(crate) fn lower(&self, backend: &Backend) -> Result<sys::attn_partial> {
        let out = backend.tensor("out", self.out.0, None)?;
        let lse = backend.tensor("lse", self.lse.0, Some(F32))?;
        Ok(sys::attn_partial {
            struct_size: struct_size::<sys::attn_partial>(),
            out: out.ptr,
            out_bytes: out.bytes,
            out_token_stride: out.strides.token,
            out_head_stride: out.strides.head,
            dtype: out.raw_dtype(),
            lse: lse.ptr.cast(),
            lse_bytes: lse.bytes,
            lse_token_stride: lse.strides.token,
            lse_head_stride: lse.strides.head,
        })
    }
}

/// The arguments of [`Backend::merge`].
#[derive(Debug, Default)]
pub struct MergeArgs<'a> {
    /// Results over disjoint keys: at most [`MAX_PARTIALS`].
    pub partials: &'a [Partial<'a>],
    /// `out` and `lse` hold one more partial, which counts as the first.
    pub in_place: bool,
    /// Rows of every tensor.
    pub num_tokens: usize,
    /// Heads in a row.
    pub heads: usize,
    /// Values in a head.
    pub dim: usize,
    /// `[num_tokens, heads, dim]`.
    pub out: BufferMut<'a>,
    /// Optional `[num_tokens, heads]`.
    pub lse: BufferMut<'a>,
    /// Optional: one scale, or one for each head.
    pub out_scale: Buffer<'a>,
    /// Optional `[heads]`. The partials must have run without them.
    pub sinks: Buffer<'a>,
}

impl MergeArgs<'_> {
    pub(crate) fn lower(
        &self,
        backend: &Backend,
        partials: &[sys::attn_partial],
    ) -> Result<sys::attn_merge_args> {
        let out = backend.tensor("out", self.out.0, None)?;
        let lse = backend.tensor("lse", self.lse.0, Some(F32))?;
        let out_scale = backend.array("out_scale", self.out_scale.0, Some(F32))?;
        let sinks = backend.array("sinks", self.sinks.0, None)?;
        Ok(sys::attn_merge_args {
            struct_size: struct_size::<sys::attn_merge_args>(),
            num_tokens: int("num_tokens", self.num_tokens)?,
            heads: int("heads", self.heads)?,
            dim: int("dim", self.dim)?,
            out: out.ptr,
            out_bytes: out.bytes,
            out_token_stride: out.strides.token,
            out_head_stride: out.strides.head,
            out_dtype: out.raw_dtype(),
            lse: lse.ptr.cast(),
            lse_bytes: lse.bytes,
            lse_token_stride: lse.strides.token,
            lse_head_stride: lse.strides.head,
            out_scale: out_scale.ptr.cast(),
            out_scale_bytes: out_scale.bytes,
            sinks: sinks.ptr,
            sinks_bytes: sinks.bytes,
            sinks_dtype: sinks.raw_dtype(),
            num_partials: int("partials.len()", partials.len())?,
            partials: partials.as_ptr(),
            reserved: 0,
        })
    }
}

impl Backend {
    /// Combines partial results over disjoint keys into the result over all of them.
    pub fn merge(&self, args: MergeArgs<'_>, stream: Stream) -> Result<()> {
        let own = Partial { out: args.out.as_buffer(), lse: args.lse.as_buffer() };
        let all = args.in_place.then_some(&own).into_iter().chain(args.partials);
        let partials = all.map(|partial| partial.lower(self)).collect::<Result<Vec<_>>>()?;
        let args = args.lower(self, &partials)?;
        // SAFETY: the buffers are checked, and borrowed for the call.
        check(unsafe { sys::attn_merge(self.raw(), &args, stream.0) })
    }
}
