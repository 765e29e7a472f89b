//! One kind of indexer, at given capacities.

use std::ptr;

use crate::dtype::or_default;
use crate::error::check;
use crate::ffi::{Name, c_enum, int, static_name, struct_size};
use crate::{Backend, DType, KernelInfo, Result, RowFormat, sys};

c_enum! {
    /// How the query at position p scores its candidates.
    #[derive(Default)]
    ScoreKind {
        /// The lightning indexer. Entry e < floor((p + 1) / `ratio`) scores the sum over the heads
        /// of their weight times max(q . k, 0). A token gets one list.
        #[default]
        ReluSum = sys::ATTN_SCORE_RELU_SUM,
        /// MiniMax M3. A block scores the largest q . k over its keys j <= p. A token gets a list
        /// for each head.
        BlockMax = sys::ATTN_SCORE_BLOCK_MAX,
    }
}

/// The geometry, types and capacities of a [`SelectPlan`].
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct SelectDesc<'a> {
    /// What the candidates are, and how they score.
    pub score_kind: ScoreKind,
    /// Query heads. They share one head of keys.
    pub q_heads: usize,
    /// Values in a head.
    pub dim: usize,
    /// Default: bf16, or e4m3 over packed rows.
    pub q_dtype: Option<DType>,
    /// Default: `q_dtype`, or e4m3 for packed rows.
    pub kv_dtype: Option<DType>,
    /// The cache's: plain, or [`RowFormat::Packed132`].
    pub row_format: RowFormat,
    /// Keys in a page.
    pub page_size: usize,
    /// Requests in a batch.
    pub max_requests: usize,
    /// Query tokens in a batch.
    pub max_tokens: usize,
    /// Query tokens in a request. 0: `max_tokens`.
    pub max_query_len: usize,
    /// Positions in a request.
    pub max_kv_len: usize,
    /// The candidates to keep.
    pub top_k: usize,
    /// `ReluSum` only: the positions that an entry stands for. 0: 1.
    pub ratio: usize,
    /// `ReluSum` only: a list names all positions of its entries, and then those up to p that have
    /// no entry yet. It has (`top_k` + 1) * `ratio` - 1 places, and not `top_k`.
    pub expand_entries: bool,
    /// `BlockMax` only: keys in a block. 0: `page_size`.
    pub block_size: usize,
    /// `BlockMax` only: these are always kept, and count among `top_k`.
    pub first_blocks: usize,
    /// `BlockMax` only: so are these, of which the query's own is the last.
    pub last_blocks: usize,
    /// Default: $ATTN_SELECT_KERNEL, or else the best that fits.
    pub kernel: Option<&'a str>,
    /// `ReluSum` only: lists name the slots of their entries.
    pub indices_are_slots: bool,
}

impl SelectDesc<'_> {
    /// The C struct, and the string that it points at.
    fn lower(&self) -> Result<(sys::attn_select_desc, Name)> {
        let kernel = Name::new("kernel", self.kernel)?;
        let desc = sys::attn_select_desc {
            struct_size: struct_size::<sys::attn_select_desc>(),
            score_kind: self.score_kind as i32,
            q_heads: int("q_heads", self.q_heads)?,
            dim: int("dim", self.dim)?,
            q_dtype: or_default(self.q_dtype),
            kv_dtype: or_default(self.kv_dtype),
            row_format: self.row_format as i32,
            page_size: int("page_size", self.page_size)?,
            max_requests: int("max_requests", self.max_requests)?,
            max_tokens: int("max_tokens", self.max_tokens)?,
            max_query_len: int("max_query_len", self.max_query_len)?,
            max_kv_len: int("max_kv_len", self.max_kv_len)?,
            top_k: int("top_k", self.top_k)?,
            ratio: int("ratio", self.ratio)?,
            expand_entries: self.expand_entries.into(),
            block_size: int("block_size", self.block_size)?,
            first_blocks: int("first_blocks", self.first_blocks)?,
            last_blocks: int("last_blocks", self.last_blocks)?,
            kernel: kernel.as_ptr(),
            indices_are_slots: self.indices_are_slots.into(),
            reserved: 0,
        };
        Ok((desc, kernel))
    }
}

/// The kernel chosen for one kind of indexer. It is `Send` and `Sync`.
#[derive(Debug)]
pub struct SelectPlan {
    pub(crate) raw: *mut sys::attn_plan,
    pub(crate) backend: Backend,
    pub(crate) q_dtype: Option<DType>,
    workspace_size: u64,
}

// SAFETY: handles do not change after creation, and threads may share them.
unsafe impl Send for SelectPlan {}
// SAFETY: as above.
unsafe impl Sync for SelectPlan {}

impl Backend {
    /// Chooses and loads kernels. Call it outside graph capture.
    pub fn select_plan(&self, desc: &SelectDesc<'_>) -> Result<SelectPlan> {
        let (lowered, _name) = desc.lower()?;
        let backend = self.clone();
        let mut plan =
            SelectPlan { raw: ptr::null_mut(), backend, q_dtype: None, workspace_size: 0 };
        // SAFETY: the struct and its string outlive the call.
        check(unsafe { sys::attn_select_plan_create(self.raw(), &lowered, &mut plan.raw) })?;
        // SAFETY: the handle is live.
        check(unsafe { sys::attn_plan_workspace_size(plan.raw, &mut plan.workspace_size) })?;
        plan.q_dtype = plan.describe()?.q_dtype;
        Ok(plan)
    }

    /// As [`Backend::explain`], for [`Backend::select_plan`].
    pub fn explain_select(&self, desc: Option<&SelectDesc<'_>>) -> Result<Vec<KernelInfo>> {
        let lowered = desc.map(SelectDesc::lower).transpose()?;
        let desc = lowered.as_ref().map(|(desc, _names)| desc);
        // SAFETY: the functions are of one operation, and `lowered` holds the strings.
        unsafe {
            self.list_kernels(desc, sys::attn_select_kernel_count, sys::attn_select_kernel_explain)
        }
    }
}

impl SelectPlan {
    /// The bytes that its [`Workspace`](crate::Workspace) needs.
    pub fn workspace_size(&self) -> usize {
        self.workspace_size as usize
    }

    /// Its descriptor with every default resolved, its kernel included.
    pub fn describe(&self) -> Result<SelectDesc<'static>> {
        let mut raw = sys::attn_select_desc {
            struct_size: struct_size::<sys::attn_select_desc>(),
            ..Default::default()
        };
        // SAFETY: the handle is live, and `raw` is a sized struct.
        check(unsafe { sys::attn_select_plan_describe(self.raw, &mut raw) })?;
        Ok(SelectDesc {
            score_kind: raw.score_kind.try_into()?,
            q_heads: raw.q_heads as usize,
            dim: raw.dim as usize,
            q_dtype: Some(raw.q_dtype.try_into()?),
            kv_dtype: Some(raw.kv_dtype.try_into()?),
            row_format: raw.row_format.try_into()?,
            page_size: raw.page_size as usize,
            max_requests: raw.max_requests as usize,
            max_tokens: raw.max_tokens as usize,
            max_query_len: raw.max_query_len as usize,
            max_kv_len: raw.max_kv_len as usize,
            top_k: raw.top_k as usize,
            ratio: raw.ratio as usize,
            expand_entries: raw.expand_entries != 0,
            block_size: raw.block_size as usize,
            first_blocks: raw.first_blocks as usize,
            last_blocks: raw.last_blocks as usize,
            indices_are_slots: raw.indices_are_slots != 0,
            // SAFETY: the library's kernel names are static strings.
            kernel: unsafe { static_name(raw.kernel) },
        })
    }
}

impl Drop for SelectPlan {
    fn drop(&mut self) {
        // SAFETY: the handle is live or null, and is not used again.
        unsafe { sys::attn_plan_destroy(self.raw) };
    }
}
