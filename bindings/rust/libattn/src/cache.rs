//! A view of one layer's paged K and V.

use std::any::Any;
use std::marker::PhantomData;
use std::panic::AssertUnwindSafe;
use std::ptr;

use crate::DType::F32;
use crate::buffer::Region;
use crate::error::check;
use crate::ffi::{c_enum, int, struct_size};
use crate::{
    Backend, Buffer, BufferMut, CopyArgs, Element, Error, GatherArgs, Result, Stream, WriteArgs,
    sys,
};

c_enum! {
    /// How a cache stores a token. Packed rows are e4m3 with scales of their own, and are named by
    /// their bytes.
    #[derive(Default)]
    RowFormat {
        /// Values of the cache's type.
        #[default]
        Plain = sys::ATTN_ROW_PLAIN,
        /// DeepSeek V3.2 and GLM-5: `dim_qk` is 576, or 512 without a RoPE part.
        Packed656 = sys::ATTN_ROW_PACKED_656,
        /// DeepSeek V4: `dim_qk` is 512.
        Packed584 = sys::ATTN_ROW_PACKED_584,
        /// An indexer's keys of 128 values.
        Packed132 = sys::ATTN_ROW_PACKED_132,
    }
}

/// The memory and shape of a [`Cache`].
#[derive(Debug, Default)]
pub struct CacheDesc<'a> {
    /// Pages in the cache.
    pub num_pages: usize,
    /// Tokens in a page.
    pub page_size: usize,
    /// Heads of K and V.
    pub kv_heads: usize,
    /// Values in a head of K.
    pub dim_qk: usize,
    /// Values in a head of V. 0: `dim_qk`.
    pub dim_v: usize,
    /// With packed rows, `k` is pages of `page_size * row_format` bytes, as [`E4m3`](crate::E4m3),
    /// and `kv_heads` is 1. There is no `v`, and there are no scales. MLA's `dim_v` is 512.
    pub row_format: RowFormat,
    /// `[num_pages, page_size, kv_heads, dim_qk]`. Its type is the cache's.
    pub k: BufferMut<'a>,
    /// `[num_pages, page_size, kv_heads, dim_v]`. Absent where V lies in K's buffer.
    pub v: BufferMut<'a>,
    /// With no `v`, V starts this many elements into K's buffer, and has K's strides. 0: V is the
    /// first `dim_v` values of K, as in MLA.
    pub v_offset: usize,
    /// Optional: one scale, or one for each head.
    pub k_scale: Buffer<'a>,
    /// Optional. Where V is part of K, the default is `k_scale`.
    pub v_scale: Buffer<'a>,
}

impl CacheDesc<'_> {
    pub(crate) fn lower(&self, backend: &Backend) -> Result<sys::attn_cache_desc> {
        let k = backend.pages("k", self.k.0, None)?;
        let v = backend.pages("v", self.v_region()?, k.dtype)?;
        let k_scale = backend.array("k_scale", self.k_scale.0, Some(F32))?;
        let v_scale = backend.array("v_scale", self.v_scale.0, Some(F32))?;
        Ok(sys::attn_cache_desc {
            struct_size: struct_size::<sys::attn_cache_desc>(),
            reserved: 0,
            reserved_2: 0,
            num_pages: int("num_pages", self.num_pages)?,
            page_size: int("page_size", self.page_size)?,
            kv_heads: int("kv_heads", self.kv_heads)?,
            dim_qk: int("dim_qk", self.dim_qk)?,
            dim_v: int("dim_v", self.dim_v)?,
            row_format: self.row_format as i32,
            k: k.ptr,
            k_bytes: k.bytes,
            k_page_stride: k.strides.page,
            k_token_stride: k.strides.token,
            k_head_stride: k.strides.head,
            dtype: k.raw_dtype(),
            v: v.ptr,
            v_bytes: v.bytes,
            v_page_stride: v.strides.page,
            v_token_stride: v.strides.token,
            v_head_stride: v.strides.head,
            k_scale: k_scale.ptr.cast(),
            k_scale_bytes: k_scale.bytes,
            v_scale: v_scale.ptr.cast(),
            v_scale_bytes: v_scale.bytes,
        })
    }

    fn v_region(&self) -> Result<Region> {
        let (k, v, offset) = (self.k.0, self.v.0, self.v_offset);
        if offset == 0 {
            return Ok(v);
        }
        if !v.ptr.is_null() {
            return Err(Error::invalid("give v or v_offset, not both".into()));
        }
        let skipped = offset.saturating_mul(k.dtype.map_or(1, |dtype| dtype.size()));
        let bytes = k
            .bytes
            .checked_sub(skipped as u64)
            .ok_or_else(|| Error::invalid(format!("v_offset is {offset}, past the end of k")))?;
        Ok(Region { ptr: k.ptr.wrapping_byte_add(skipped), bytes, ..k })
    }
}

/// One layer's paged K and V. It borrows or owns their memory, and is `Send` and `Sync`.
#[derive(Debug)]
pub struct Cache<'a> {
    pub(crate) raw: *mut sys::attn_cache,
    backend: Backend,
    owned: Option<AssertUnwindSafe<Box<dyn Any + Send>>>,
    borrowed: PhantomData<BufferMut<'a>>,
}

// SAFETY: threads may share the handle, and its memory is written only through `&mut self`.
unsafe impl Send for Cache<'_> {}
// SAFETY: as above.
unsafe impl Sync for Cache<'_> {}

impl Backend {
    /// Makes a view of the caller's K and V, which stay borrowed while it lives:
    ///
    /// ```compile_fail,E0505
    /// # let backend = libattn::Backend::cpu().unwrap();
    /// let mut k = vec![0f32; 8];
    /// let cache = backend.cache(libattn::CacheDesc { k: (&mut k).into(), ..Default::default() });
    /// drop(k);
    /// drop(cache);
    /// ```
    pub fn cache<'a>(&self, desc: CacheDesc<'a>) -> Result<Cache<'a>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the buffers are checked, and borrowed for as long as the cache lives.
        check(unsafe { sys::attn_cache_create(self.raw(), &desc.lower(self)?, &mut raw) })?;
        Ok(Cache { raw, backend: self.clone(), owned: None, borrowed: PhantomData })
    }

    /// Makes a CPU cache that owns its pages, and so can be stored beside its plan.
    ///
    /// `pages` stands for the buffer `desc.k`, whose strides still apply. V lies `desc.v_offset`
    /// elements into it, or is the first `dim_v` values of K.
    pub fn owning_cache<'a, T: Element + Send + 'static>(
        &self,
        desc: CacheDesc<'a>,
        mut pages: Vec<T>,
    ) -> Result<Cache<'a>> {
        if !desc.k.0.ptr.is_null() {
            return Err(Error::invalid("give k or pages, not both".into()));
        }
        // SAFETY: a Vec's elements stay put when it moves, and only the cache can reach this one.
        let elements = unsafe { std::slice::from_raw_parts_mut(pages.as_mut_ptr(), pages.len()) };
        let k = BufferMut::from(elements).with_strides(desc.k.0.strides);
        let mut cache = self.cache(CacheDesc { k, ..desc })?;
        cache.owned = Some(AssertUnwindSafe(Box::new(pages)));
        Ok(cache)
    }
}

impl Cache<'_> {
    /// Stores new K and V in their slots, divided by the cache's scales. FP8 stores saturate.
    pub fn write(&mut self, args: WriteArgs<'_>, stream: Stream) -> Result<()> {
        let args = args.lower(&self.backend)?;
        // SAFETY: the buffers are checked, and borrowed for the call.
        check(unsafe { sys::attn_cache_write(self.raw, &args, stream.0) })
    }

    /// Copies a run of each request's keys out of their pages, multiplied by the cache's scales.
    pub fn gather(&self, args: GatherArgs<'_>, stream: Stream) -> Result<()> {
        let page_table = args.page_table.lower(&self.backend)?;
        let args = args.lower(&self.backend, &page_table)?;
        // SAFETY: the buffers are checked, and borrowed for the call.
        check(unsafe { sys::attn_cache_gather(self.raw, &args, stream.0) })
    }

    /// Copies K and V within the cache. A pair may overwrite the source of an earlier pair, but not
    /// the source or the destination of a later one.
    pub fn copy(&mut self, args: CopyArgs<'_>, stream: Stream) -> Result<()> {
        let args = args.lower(&self.backend)?;
        // SAFETY: the buffers are checked, and borrowed for the call.
        check(unsafe { sys::attn_cache_copy(self.raw, &args, stream.0) })
    }
}

impl Drop for Cache<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { sys::attn_cache_destroy(self.raw) };
    }
}
