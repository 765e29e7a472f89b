//! The arguments of one layer's attention.

use crate::DType::{F32, I32};
use crate::buffer::Region;
use crate::ffi::{int, nullable, struct_size};
use crate::{Buffer, BufferMut, Cache, PageTable, Plan, Result, StatusRecord, sys};

/// The arguments of [`Step::run`](crate::Step::run).
#[derive(Debug, Default)]
pub struct RunArgs<'a> {
    /// Rows of `q`, `out` and `lse`.
    pub num_tokens: usize,
    /// Paged plans: each request's pages.
    pub page_table: Option<PageTable<'a>>,
    /// `[num_tokens, q_heads, dim_qk]`, less `rope_dim` when `q_rope` is given.
    pub q: Buffer<'a>,
    /// `[num_tokens, q_heads, dim_v]`.
    pub out: BufferMut<'a>,
    /// Optional `[num_tokens, q_heads]`, natural log.
    pub lse: BufferMut<'a>,
    /// Ragged plans: `[kv_tokens, kv_heads, dim_qk]`, less `rope_dim` when `k_rope` is given.
    pub k: Buffer<'a>,
    /// Ragged plans: `[kv_tokens, kv_heads, dim_v]`. Absent where V is part of K.
    pub v: Buffer<'a>,
    /// Ragged plans, optional: one scale, or one for each head.
    pub k_scale: Buffer<'a>,
    /// Ragged plans, optional: one scale, or one for each head.
    pub v_scale: Buffer<'a>,
    /// Ragged plans: rows of `k` and `v`.
    pub kv_tokens: usize,
    /// Values in a head of `q_rope` and `k_rope`.
    pub rope_dim: usize,
    /// Optional `[num_tokens, q_heads, rope_dim]`: the last values of Q.
    pub q_rope: Buffer<'a>,
    /// Optional `[kv_tokens, kv_heads, rope_dim]`: the last values of ragged K.
    pub k_rope: Buffer<'a>,
    /// Optional: one scale, or one for each head.
    pub q_scale: Buffer<'a>,
    /// Optional: one scale, or one for each head.
    pub out_scale: Buffer<'a>,
    /// Optional `[q_heads]`: adds exp(sink) to each softmax's denominator.
    pub sinks: Buffer<'a>,
    /// Leaves the rows from the last query offset on untouched.
    pub keep_padding: bool,
    /// `[q_heads]`, for plans with `alibi`.
    pub alibi_slopes: Buffer<'a>,
    /// `[num_tokens, kv_heads, top_k]`, for plans with `top_k`. -1 is padding.
    pub block_indices: Buffer<'a>,
    /// Optional `[num_tokens, kv_heads]`, for plans with `index_lens`: 0 to `top_k`.
    pub index_lens: Buffer<'a>,
    /// For plans with `extra_ratio`.
    pub extra_cache: Option<&'a Cache<'a>>,
    /// Each request's pages of the extra cache, unless lists name its slots.
    pub extra_page_table: Option<PageTable<'a>>,
    /// Optional: where bad metadata is reported.
    pub status: StatusRecord<'a>,
}

/// A run's page table and extra page table.
type Tables = [Option<sys::attn_page_table>; 2];

impl RunArgs<'_> {
    pub(crate) fn tables(&self, plan: &Plan<'_>) -> Result<Tables> {
        let lower =
            |table: Option<PageTable<'_>>| table.map(|t| t.lower(&plan.backend)).transpose();
        Ok([lower(self.page_table)?, lower(self.extra_page_table)?])
    }

    /// The result points at `tables`.
    pub(crate) fn lower(
        &self,
        plan: &Plan<'_>,
        workspace: Region,
        tables: &Tables,
    ) -> Result<sys::attn_run_args> {
        let backend = &plan.backend;
        let q = backend.tensor("q", self.q.0, Some(plan.q_dtype))?;
        let out = backend.tensor("out", self.out.0, Some(plan.out_dtype))?;
        let lse = backend.tensor("lse", self.lse.0, Some(F32))?;
        let k = backend.tensor("k", self.k.0, Some(plan.kv_dtype))?;
        let v = backend.tensor("v", self.v.0, Some(plan.kv_dtype))?;
        let k_scale = backend.array("k_scale", self.k_scale.0, Some(F32))?;
        let v_scale = backend.array("v_scale", self.v_scale.0, Some(F32))?;
        let q_rope = backend.tensor("q_rope", self.q_rope.0, Some(plan.q_dtype))?;
        let k_rope = backend.tensor("k_rope", self.k_rope.0, Some(plan.kv_dtype))?;
        let q_scale = backend.array("q_scale", self.q_scale.0, Some(F32))?;
        let out_scale = backend.array("out_scale", self.out_scale.0, Some(F32))?;
        let sinks = backend.array("sinks", self.sinks.0, None)?;
        let alibi_slopes = backend.array("alibi_slopes", self.alibi_slopes.0, Some(F32))?;
        let block_indices = backend.tensor("block_indices", self.block_indices.0, Some(I32))?;
        let index_lens = backend.tensor("index_lens", self.index_lens.0, Some(I32))?;
        Ok(sys::attn_run_args {
            struct_size: struct_size::<sys::attn_run_args>(),
            num_tokens: int("num_tokens", self.num_tokens)?,
            page_table: nullable(tables[0].as_ref()),
            q: q.ptr,
            q_bytes: q.bytes,
            q_token_stride: q.strides.token,
            q_head_stride: q.strides.head,
            out: out.ptr,
            out_bytes: out.bytes,
            out_token_stride: out.strides.token,
            out_head_stride: out.strides.head,
            lse: lse.ptr.cast(),
            lse_bytes: lse.bytes,
            lse_token_stride: lse.strides.token,
            lse_head_stride: lse.strides.head,
            k: k.ptr,
            k_bytes: k.bytes,
            k_token_stride: k.strides.token,
            k_head_stride: k.strides.head,
            v: v.ptr,
            v_bytes: v.bytes,
            v_token_stride: v.strides.token,
            v_head_stride: v.strides.head,
            k_scale: k_scale.ptr.cast(),
            k_scale_bytes: k_scale.bytes,
            v_scale: v_scale.ptr.cast(),
            v_scale_bytes: v_scale.bytes,
            kv_tokens: int("kv_tokens", self.kv_tokens)?,
            rope_dim: int("rope_dim", self.rope_dim)?,
            q_rope: q_rope.ptr,
            q_rope_bytes: q_rope.bytes,
            q_rope_token_stride: q_rope.strides.token,
            q_rope_head_stride: q_rope.strides.head,
            k_rope: k_rope.ptr,
            k_rope_bytes: k_rope.bytes,
            k_rope_token_stride: k_rope.strides.token,
            k_rope_head_stride: k_rope.strides.head,
            q_scale: q_scale.ptr.cast(),
            q_scale_bytes: q_scale.bytes,
            out_scale: out_scale.ptr.cast(),
            out_scale_bytes: out_scale.bytes,
            sinks: sinks.ptr,
            sinks_bytes: sinks.bytes,
            sinks_dtype: sinks.raw_dtype(),
            keep_padding: self.keep_padding.into(),
            alibi_slopes: alibi_slopes.ptr.cast(),
            alibi_slopes_bytes: alibi_slopes.bytes,
            block_indices: block_indices.ptr.cast(),
            block_indices_bytes: block_indices.bytes,
            block_indices_token_stride: block_indices.strides.token,
            block_indices_head_stride: block_indices.strides.head,
            index_lens: index_lens.ptr.cast(),
            index_lens_bytes: index_lens.bytes,
            index_lens_token_stride: index_lens.strides.token,
            index_lens_head_stride: index_lens.strides.head,
            extra_cache: self.extra_cache.map_or(std::ptr::null(), |cache| cache.raw.cast_const()),
            extra_page_table: nullable(tables[1].as_ref()),
            status: backend.status(self.status)?,
            workspace: workspace.ptr,
            workspace_bytes: workspace.bytes,
        })
    }
}
