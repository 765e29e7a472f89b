//! One kind of layer, at given capacities.

use std::ffi::c_char;
use std::marker::PhantomData;
use std::ptr;

use crate::dtype::or_default;
use crate::error::check;
use crate::ffi::{Name, int, static_name, struct_size};
use crate::{Backend, DType, Result, RowFormat, sys};

/// The geometry, types, capacities and masks of a [`Plan`].
///
/// Query i of a request with Q queries is at position p = kv_len - Q + i, and sees key j when every
/// mask that is set allows it.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlanDesc<'a> {
    /// Query heads.
    pub q_heads: usize,
    /// Divides `q_heads`. 0: `q_heads`.
    pub kv_heads: usize,
    /// Values in a head of Q and K.
    pub dim_qk: usize,
    /// 0: `dim_qk`.
    pub dim_v: usize,
    /// Default: bf16.
    pub q_dtype: DType,
    /// Default: `q_dtype`.
    pub kv_dtype: Option<DType>,
    /// Default: `q_dtype`, or bf16 for an FP8 Q.
    pub out_dtype: Option<DType>,
    /// 0: ragged K and V, and no cache.
    pub page_size: usize,
    /// Requests in a batch.
    pub max_requests: usize,
    /// Query tokens in a batch.
    pub max_tokens: usize,
    /// Query tokens in a request. 0: `max_tokens`.
    pub max_query_len: usize,
    /// Keys in a request.
    pub max_kv_len: usize,
    /// 0: 1 / sqrt(`dim_qk`). Required when `dim_v` differs from `dim_qk`.
    pub scale: f32,
    /// c: a score x becomes c * tanh(x / c).
    pub softcap: f32,
    /// Subtracts `alibi_slopes[head]` * |p - j|.
    pub alibi: bool,
    /// j <= p.
    pub causal: bool,
    /// W: j > p - W.
    pub window: usize,
    /// R: j < p + R.
    pub window_right: usize,
    /// C: floor(j / C) == floor(p / C).
    pub chunk_size: usize,
    /// Above 0, batches may carry a tree mask over this many keys.
    pub max_tree_len: usize,
    /// Batches may carry spans.
    pub spans: bool,
    /// Above 0, each query sees only the blocks in its `block_indices`.
    pub top_k: usize,
    /// Keys in a block: 1 for a list of positions. 0: `page_size`.
    pub block_size: usize,
    /// Batches may carry prefix groups.
    pub shared_prefixes: bool,
    /// A request's bits do not depend on its batch.
    pub batch_invariant: bool,
    /// Ranks that share each request's keys. 0: 1.
    pub cp_size: usize,
    /// This rank holds the positions p with (p / `cp_interleave`) % `cp_size` == `cp_rank`.
    pub cp_rank: usize,
    /// 0: 1.
    pub cp_interleave: usize,
    /// Default: $ATTN_DECODE_KERNEL, or else the best that fits.
    pub decode_kernel: Option<&'a str>,
    /// Default: $ATTN_PREFILL_KERNEL, or else the best that fits.
    pub prefill_kernel: Option<&'a str>,
    /// At most this many workers share decode work. 0: the tuning profile's, or else the kernel's.
    pub decode_workers: usize,
    /// Decode splits fall on multiples of this. 0: the tuning profile's, or else the kernel's.
    pub split_keys: usize,
    /// V is the first `dim_v` values of K, as in MLA. On a GPU a `dim_qk` over 256 with a smaller
    /// `dim_v` implies it.
    pub v_in_k: bool,
    /// The cache's. Packed rows imply `v_in_k` and a `kv_dtype` of e4m3.
    pub row_format: RowFormat,
    /// With `top_k`: runs may carry the length of each list.
    pub index_lens: bool,
    /// With `top_k`: lists name slots. No mask and no page table applies.
    pub indices_are_slots: bool,
    /// DeepSeek V4. Above 0, a query sees its causal window of the cache, and the entries
    /// e < (p + 1) / `extra_ratio` of an extra cache: with `top_k`, those in its list.
    pub extra_ratio: usize,
    /// Entries in a page of the extra cache. 0: `page_size`.
    pub extra_page_size: usize,
}

/// The C struct, with the strings that it points at.
pub(crate) struct Lowered {
    pub(crate) desc: sys::attn_plan_desc,
    _names: [Name; 2],
}

impl PlanDesc<'_> {
    pub(crate) fn lower(&self) -> Result<Lowered> {
        let decode_kernel = Name::new("decode_kernel", self.decode_kernel)?;
        let prefill_kernel = Name::new("prefill_kernel", self.prefill_kernel)?;
        let desc = sys::attn_plan_desc {
            struct_size: struct_size::<sys::attn_plan_desc>(),
            q_heads: int("q_heads", self.q_heads)?,
            kv_heads: int("kv_heads", self.kv_heads)?,
            dim_qk: int("dim_qk", self.dim_qk)?,
            dim_v: int("dim_v", self.dim_v)?,
            q_dtype: self.q_dtype as i32,
            kv_dtype: or_default(self.kv_dtype),
            out_dtype: or_default(self.out_dtype),
            page_size: int("page_size", self.page_size)?,
            max_requests: int("max_requests", self.max_requests)?,
            max_tokens: int("max_tokens", self.max_tokens)?,
            max_query_len: int("max_query_len", self.max_query_len)?,
            max_kv_len: int("max_kv_len", self.max_kv_len)?,
            scale: self.scale,
            softcap: self.softcap,
            alibi: self.alibi.into(),
            causal: self.causal.into(),
            window: int("window", self.window)?,
            window_right: int("window_right", self.window_right)?,
            chunk_size: int("chunk_size", self.chunk_size)?,
            max_tree_len: int("max_tree_len", self.max_tree_len)?,
            spans: self.spans.into(),
            top_k: int("top_k", self.top_k)?,
            block_size: int("block_size", self.block_size)?,
            shared_prefixes: self.shared_prefixes.into(),
            batch_invariant: self.batch_invariant.into(),
            cp_size: int("cp_size", self.cp_size)?,
            cp_rank: int("cp_rank", self.cp_rank)?,
            cp_interleave: int("cp_interleave", self.cp_interleave)?,
            decode_kernel: decode_kernel.as_ptr(),
            prefill_kernel: prefill_kernel.as_ptr(),
            decode_workers: int("decode_workers", self.decode_workers)?,
            split_keys: int("split_keys", self.split_keys)?,
            v_in_k: self.v_in_k.into(),
            row_format: self.row_format as i32,
            index_lens: self.index_lens.into(),
            indices_are_slots: self.indices_are_slots.into(),
            extra_ratio: int("extra_ratio", self.extra_ratio)?,
            extra_page_size: int("extra_page_size", self.extra_page_size)?,
            reserved: 0,
        };
        Ok(Lowered { desc, _names: [decode_kernel, prefill_kernel] })
    }
}

/// Kernels chosen for one kind of layer. It is `Send` and `Sync`, and borrows nothing: in a struct,
/// write `Plan<'static>`.
#[derive(Debug)]
pub struct Plan<'a> {
    pub(crate) raw: *mut sys::attn_plan,
    pub(crate) backend: Backend,
    pub(crate) q_dtype: DType,
    pub(crate) kv_dtype: DType,
    pub(crate) out_dtype: DType,
    workspace_size: u64,
    lifetime: PhantomData<&'a ()>,
}

// SAFETY: handles do not change after creation, and threads may share them.
unsafe impl Send for Plan<'_> {}
// SAFETY: as above.
unsafe impl Sync for Plan<'_> {}

impl Backend {
    /// Chooses and loads kernels. Call it outside graph capture.
    pub fn plan(&self, desc: &PlanDesc<'_>) -> Result<Plan<'static>> {
        let mut plan = Plan {
            raw: ptr::null_mut(),
            backend: self.clone(),
            q_dtype: DType::default(),
            kv_dtype: DType::default(),
            out_dtype: DType::default(),
            workspace_size: 0,
            lifetime: PhantomData,
        };
        let lowered = desc.lower()?;
        // SAFETY: the struct and its strings outlive the call.
        check(unsafe { sys::attn_plan_create(self.raw(), &lowered.desc, &mut plan.raw) })?;
        // SAFETY: the handle is live.
        check(unsafe { sys::attn_plan_workspace_size(plan.raw, &mut plan.workspace_size) })?;
        let raw = plan.raw_desc()?;
        plan.q_dtype = raw.q_dtype.try_into()?;
        plan.kv_dtype = raw.kv_dtype.try_into()?;
        plan.out_dtype = raw.out_dtype.try_into()?;
        Ok(plan)
    }
}

impl Plan<'_> {
    /// The bytes that its [`Workspace`](crate::Workspace) needs.
    pub fn workspace_size(&self) -> usize {
        self.workspace_size as usize
    }

    /// Its descriptor with every default resolved: types, scale, kernels and split settings.
    pub fn describe(&self) -> Result<PlanDesc<'static>> {
        let raw = self.raw_desc()?;
        // SAFETY: the library's kernel names are static strings.
        let name = |text: *const c_char| unsafe { static_name(text) };
        Ok(PlanDesc {
            q_heads: raw.q_heads as usize,
            kv_heads: raw.kv_heads as usize,
            dim_qk: raw.dim_qk as usize,
            dim_v: raw.dim_v as usize,
            q_dtype: raw.q_dtype.try_into()?,
            kv_dtype: Some(raw.kv_dtype.try_into()?),
            out_dtype: Some(raw.out_dtype.try_into()?),
            page_size: raw.page_size as usize,
            max_requests: raw.max_requests as usize,
            max_tokens: raw.max_tokens as usize,
            max_query_len: raw.max_query_len as usize,
            max_kv_len: raw.max_kv_len as usize,
            scale: raw.scale,
            softcap: raw.softcap,
            alibi: raw.alibi != 0,
            causal: raw.causal != 0,
            window: raw.window as usize,
            window_right: raw.window_right as usize,
            chunk_size: raw.chunk_size as usize,
            max_tree_len: raw.max_tree_len as usize,
            spans: raw.spans != 0,
            top_k: raw.top_k as usize,
            block_size: raw.block_size as usize,
            shared_prefixes: raw.shared_prefixes != 0,
            batch_invariant: raw.batch_invariant != 0,
            cp_size: raw.cp_size as usize,
            cp_rank: raw.cp_rank as usize,
            cp_interleave: raw.cp_interleave as usize,
            decode_kernel: name(raw.decode_kernel),
            prefill_kernel: name(raw.prefill_kernel),
            decode_workers: raw.decode_workers as usize,
            split_keys: raw.split_keys as usize,
            v_in_k: raw.v_in_k != 0,
            row_format: raw.row_format.try_into()?,
            index_lens: raw.index_lens != 0,
            indices_are_slots: raw.indices_are_slots != 0,
            extra_ratio: raw.extra_ratio as usize,
            extra_page_size: raw.extra_page_size as usize,
        })
    }

    fn raw_desc(&self) -> Result<sys::attn_plan_desc> {
        let mut raw = sys::attn_plan_desc {
            struct_size: struct_size::<sys::attn_plan_desc>(),
            ..Default::default()
        };
        // SAFETY: the handle is live, and `raw` is a sized struct.
        check(unsafe { sys::attn_plan_describe(self.raw, &mut raw) })?;
        Ok(raw)
    }
}

impl Drop for Plan<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live or null, and is not used again.
        unsafe { sys::attn_plan_destroy(self.raw) };
    }
}
