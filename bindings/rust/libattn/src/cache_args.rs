//! The arguments of a cache's write, gather and copy.

use crate::dtype::or_default;
use crate::ffi::{c_enum, int, struct_size};
use crate::{Backend, Buffer, BufferMut, PageTable, Result, StatusRecord, sys};

c_enum! {
    /// Which values RoPE pairs.
    Rotary {
        /// Value i with value i + `rotary_dim` / 2 (NeoX, Llama).
        Halves = sys::ATTN_ROTARY_HALVES,
        /// Value 2i with value 2i + 1 (GPT-J).
        Interleaved = sys::ATTN_ROTARY_INTERLEAVED,
    }
}

c_enum! {
    /// An RMS norm of each head: rms(x) = x / sqrt(mean(x^2) + `norm_eps`), in fp32.
    Norm {
        /// rms(x).
        Plain = sys::ATTN_NORM_PLAIN,
        /// rms(x) * w (Qwen3, Gemma 4, MLA).
        Weight = sys::ATTN_NORM_WEIGHT,
        /// rms(x) * (1 + w) (Gemma 3, Qwen3.5).
        OnePlusWeight = sys::ATTN_NORM_ONE_PLUS_WEIGHT,
    }
}

/// The arguments of [`Cache::write`](crate::Cache::write).
#[derive(Debug, Default)]
pub struct WriteArgs<'a> {
    /// Tokens to write.
    pub num_tokens: usize,
    /// `[num_tokens]`. A negative slot skips its token's K and V.
    pub slots: Buffer<'a>,
    /// `[num_tokens, kv_heads, dim_qk - rope_dim]`. `v`, `k_rope` and `q` have its type.
    pub k: Buffer<'a>,
    /// `[num_tokens, kv_heads, dim_v]`. Absent where V is part of K.
    pub v: Buffer<'a>,
    /// Optional `[num_tokens, kv_heads, rope_dim]`: the last values of K.
    pub k_rope: Buffer<'a>,
    /// Values in a head of `k_rope`.
    pub rope_dim: usize,
    /// Rotates K on its way into the cache, and Q in place.
    pub rotary: Option<Rotary>,
    /// Values of a head to rotate. 0: `dim_qk - rotary_offset`.
    pub rotary_dim: usize,
    /// The first value to rotate.
    pub rotary_offset: usize,
    /// `[positions, rotary_dim]`: a row's cosines, then its sines.
    pub cos_sin: Buffer<'a>,
    /// `[num_tokens]`, or with `mrope_sections` `[3, num_tokens]`: each token's row of `cos_sin`.
    pub positions: Buffer<'a>,
    /// M-RoPE: how many pairs turn by a token's time, height and width. All 0: plain RoPE.
    pub mrope_sections: [usize; 3],
    /// The axes take turns, as in Qwen3-VL.
    pub mrope_interleaved: bool,
    /// From one axis of `positions` to the next. 0: `num_tokens`.
    pub positions_axis_stride: i64,
    /// Optional `[num_tokens, q_heads, dim_qk]`, to norm and rotate. A layer that stores nothing
    /// gives it without `slots`, `k` and `v`.
    pub q: BufferMut<'a>,
    /// Heads of `q`.
    pub q_heads: usize,
    /// Norms Q in place, before RoPE.
    pub q_norm: Option<Norm>,
    /// Norms K, before RoPE.
    pub k_norm: Option<Norm>,
    /// Norms V.
    pub v_norm: Option<Norm>,
    /// `[dim_qk]`. The three weights have one type.
    pub q_norm_weight: Buffer<'a>,
    /// `[k_norm_dim]`.
    pub k_norm_weight: Buffer<'a>,
    /// `[dim_v]`.
    pub v_norm_weight: Buffer<'a>,
    /// Only so many first values of K are normed: MLA's latent. 0: `dim_qk`.
    pub k_norm_dim: usize,
    /// 0: 1e-6.
    pub norm_eps: f32,
    /// Optional: where bad metadata is reported.
    pub status: StatusRecord<'a>,
}

impl WriteArgs<'_> {
    pub(crate) fn lower(&self, backend: &Backend) -> Result<sys::attn_write_args> {
        let slots = backend.array("slots", self.slots.0, None)?;
        let k = backend.tensor("k", self.k.0, None)?;
        let v = backend.tensor("v", self.v.0, k.dtype)?;
        let k_rope = backend.tensor("k_rope", self.k_rope.0, k.dtype)?;
        let cos_sin = backend.array("cos_sin", self.cos_sin.0, None)?;
        let positions = backend.array("positions", self.positions.0, None)?;
        let q = backend.tensor("q", self.q.0, k.dtype)?;
        let q_weight = backend.array("q_norm_weight", self.q_norm_weight.0, None)?;
        let k_weight = backend.array("k_norm_weight", self.k_norm_weight.0, q_weight.dtype)?;
        let norm_weight_dtype = q_weight.dtype.or(k_weight.dtype);
        let v_weight = backend.array("v_norm_weight", self.v_norm_weight.0, norm_weight_dtype)?;
        let norm = |norm: Option<Norm>| norm.map_or(sys::ATTN_NORM_NONE, |norm| norm as i32);
        let [time, height, width] = self.mrope_sections.map(|pairs| int("mrope_sections", pairs));
        Ok(sys::attn_write_args {
            struct_size: struct_size::<sys::attn_write_args>(),
            num_tokens: int("num_tokens", self.num_tokens)?,
            slots: slots.ptr,
            slots_bytes: slots.bytes,
            slots_dtype: slots.raw_dtype(),
            k: k.ptr,
            k_bytes: k.bytes,
            k_token_stride: k.strides.token,
            k_head_stride: k.strides.head,
            dtype: or_default(k.dtype.or(q.dtype)),
            v: v.ptr,
            v_bytes: v.bytes,
            v_token_stride: v.strides.token,
            v_head_stride: v.strides.head,
            k_rope: k_rope.ptr,
            k_rope_bytes: k_rope.bytes,
            k_rope_token_stride: k_rope.strides.token,
            k_rope_head_stride: k_rope.strides.head,
            rope_dim: int("rope_dim", self.rope_dim)?,
            rotary: self.rotary.map_or(sys::ATTN_ROTARY_NONE, |rotary| rotary as i32),
            rotary_dim: int("rotary_dim", self.rotary_dim)?,
            rotary_offset: int("rotary_offset", self.rotary_offset)?,
            cos_sin: cos_sin.ptr,
            cos_sin_bytes: cos_sin.bytes,
            cos_sin_dtype: cos_sin.raw_dtype(),
            positions: positions.ptr,
            positions_bytes: positions.bytes,
            positions_dtype: positions.raw_dtype(),
            q: q.ptr,
            q_bytes: q.bytes,
            q_token_stride: q.strides.token,
            q_head_stride: q.strides.head,
            q_heads: int("q_heads", self.q_heads)?,
            q_norm: norm(self.q_norm),
            k_norm: norm(self.k_norm),
            v_norm: norm(self.v_norm),
            norm_weight_dtype: or_default(norm_weight_dtype.or(v_weight.dtype)),
            q_norm_weight: q_weight.ptr,
            q_norm_weight_bytes: q_weight.bytes,
            k_norm_weight: k_weight.ptr,
            k_norm_weight_bytes: k_weight.bytes,
            v_norm_weight: v_weight.ptr,
            v_norm_weight_bytes: v_weight.bytes,
            norm_eps: self.norm_eps,
            k_norm_dim: int("k_norm_dim", self.k_norm_dim)?,
            mrope_sections: [time?, height?, width?],
            mrope_interleaved: self.mrope_interleaved.into(),
            positions_axis_stride: self.positions_axis_stride,
            status: backend.status(self.status)?,
            reserved: 0,
        })
    }
}

/// The arguments of [`Cache::gather`](crate::Cache::gather).
#[derive(Debug, Default)]
pub struct GatherArgs<'a> {
    /// Requests to gather.
    pub num_requests: usize,
    /// Rows of `k` and `v`.
    pub num_tokens: usize,
    /// Each request's pages.
    pub page_table: PageTable<'a>,
    /// `[num_requests + 1]`: request r fills rows `offsets[r]` to `offsets[r + 1]`.
    pub offsets: Buffer<'a>,
    /// Optional `[num_requests]`: the first key to take.
    pub starts: Buffer<'a>,
    /// Optional `[num_tokens, kv_heads, dim_qk]`.
    pub k: BufferMut<'a>,
    /// Optional `[num_tokens, kv_heads, dim_v]`, of the type of `k`.
    pub v: BufferMut<'a>,
    /// Optional: where bad metadata is reported.
    pub status: StatusRecord<'a>,
}

impl GatherArgs<'_> {
    pub(crate) fn lower(
        &self,
        backend: &Backend,
        page_table: &sys::attn_page_table,
    ) -> Result<sys::attn_gather_args> {
        let offsets = backend.array("offsets", self.offsets.0, None)?;
        let starts = backend.array("starts", self.starts.0, None)?;
        let k = backend.tensor("k", self.k.0, None)?;
        let v = backend.tensor("v", self.v.0, k.dtype)?;
        Ok(sys::attn_gather_args {
            struct_size: struct_size::<sys::attn_gather_args>(),
            num_requests: int("num_requests", self.num_requests)?,
            num_tokens: int("num_tokens", self.num_tokens)?,
            page_table,
            offsets: offsets.ptr,
            offsets_bytes: offsets.bytes,
            offsets_dtype: offsets.raw_dtype(),
            starts: starts.ptr,
            starts_bytes: starts.bytes,
            starts_dtype: starts.raw_dtype(),
            k: k.ptr,
            k_bytes: k.bytes,
            k_token_stride: k.strides.token,
            k_head_stride: k.strides.head,
            dtype: or_default(k.dtype.or(v.dtype)),
            v: v.ptr,
            v_bytes: v.bytes,
            v_token_stride: v.strides.token,
            v_head_stride: v.strides.head,
            status: backend.status(self.status)?,
        })
    }
}

/// The arguments of [`Cache::copy`](crate::Cache::copy).
#[derive(Clone, Copy, Debug, Default)]
pub struct CopyArgs<'a> {
    /// Copies to make.
    pub num_pairs: usize,
    /// The indices are page ids, not slots.
    pub whole_pages: bool,
    /// `[num_pairs]`. A negative index on either side skips the pair.
    pub sources: Buffer<'a>,
    /// `[num_pairs]`, of the type of `sources`.
    pub destinations: Buffer<'a>,
    /// Optional: where bad metadata is reported.
    pub status: StatusRecord<'a>,
}

impl CopyArgs<'_> {
    pub(crate) fn lower(&self, backend: &Backend) -> Result<sys::attn_copy_args> {
        let sources = backend.array("sources", self.sources.0, None)?;
        let destinations = backend.array("destinations", self.destinations.0, sources.dtype)?;
        Ok(sys::attn_copy_args {
            struct_size: struct_size::<sys::attn_copy_args>(),
            num_pairs: int("num_pairs", self.num_pairs)?,
            whole_pages: self.whole_pages.into(),
            sources: sources.ptr,
            sources_bytes: sources.bytes,
            index_dtype: sources.raw_dtype(),
            destinations: destinations.ptr,
            destinations_bytes: destinations.bytes,
            status: backend.status(self.status)?,
        })
    }
}
