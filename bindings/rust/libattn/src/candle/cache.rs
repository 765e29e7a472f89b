//! One layer's paged K and V, in candle's memory.

use candle_core::{DType, Tensor};

use super::backend::ANY;
use super::{Backend, raw};
use crate::{CacheDesc, CopyArgs, Result, Rotary, WriteArgs};

/// RoPE for [`Cache::rotate_and_write`].
#[derive(Clone, Copy, Debug)]
pub struct Rope<'a> {
    /// Which values it pairs.
    pub rotary: Rotary,
    /// `[positions, rotary_dim]`: a row's cosines, then its sines.
    pub cos_sin: &'a Tensor,
    /// `[tokens]`: each token's row of `cos_sin`.
    pub positions: &'a Tensor,
}

/// One layer's paged K and V, which it owns.
#[derive(Debug)]
pub struct Cache {
    pub(super) handle: crate::Cache<'static>,
    pub(super) backend: Backend,
    /// K and V, each `[pages, page_size, kv_heads, dim]`.
    pages: [Tensor; 2],
}

impl Backend {
    /// Allocates K and V, each of `shape`: `[pages, page_size, kv_heads, dim]`.
    pub fn cache(&self, shape: [usize; 4], dtype: DType) -> Result<Cache> {
        let [num_pages, page_size, kv_heads, dim_qk] = shape;
        let pages = [self.zeros(&shape, dtype)?, self.zeros(&shape, dtype)?];
        // SAFETY: the cache keeps the tensors, and gives nobody access to them.
        let (k, v) = unsafe { (raw::buffer_mut(&pages[0])?, raw::buffer_mut(&pages[1])?) };
        let desc = CacheDesc { num_pages, page_size, kv_heads, dim_qk, k, v, ..Default::default() };
        Ok(Cache { handle: self.handle.cache(desc)?, backend: self.clone(), pages })
    }
}

impl Cache {
    /// Stores `k` and `v`, `[tokens, kv_heads, dim]`, in their `slots`. A negative slot is skipped.
    pub fn write(&mut self, slots: &Tensor, k: &Tensor, v: &Tensor) -> Result<()> {
        self.write_with(slots, k, v, WriteArgs::default())
    }

    /// Rotates `k` on its way into the cache, and returns the rotated `q`, `[tokens, heads, dim]`.
    pub fn rotate_and_write(
        &mut self,
        slots: &Tensor,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        rope: Rope<'_>,
    ) -> Result<Tensor> {
        let (tokens, dim) = (slots.elem_count(), self.pages[0].dims()[3]);
        let rotated = self.backend.copy("q", q, &[tokens, ANY, dim])?;
        let cos_sin = self.backend.input("cos_sin", rope.cos_sin, &[ANY, ANY])?;
        let positions = self.backend.input("positions", rope.positions, &[tokens])?;
        // SAFETY: nobody else has the copy yet.
        let q = unsafe { raw::buffer_mut(&rotated) }?;
        let args = WriteArgs {
            rotary: Some(rope.rotary),
            rotary_dim: rope.cos_sin.dims()[1],
            cos_sin: cos_sin.buffer(),
            positions: positions.buffer(),
            q,
            q_heads: rotated.dims()[1],
            ..Default::default()
        };
        self.write_with(slots, k, v, args)?;
        Ok(rotated)
    }

    /// Copies whole pages, as when a request forks. A negative index skips its pair.
    pub fn copy_pages(&mut self, sources: &Tensor, destinations: &Tensor) -> Result<()> {
        let num_pairs = sources.elem_count();
        let sources = self.backend.input("sources", sources, &[num_pairs])?;
        let destinations = self.backend.input("destinations", destinations, &[num_pairs])?;
        let args = CopyArgs {
            num_pairs,
            whole_pages: true,
            sources: sources.buffer(),
            destinations: destinations.buffer(),
            status: self.backend.status()?,
        };
        self.handle.copy(args, self.backend.stream)
    }

    fn write_with(
        &mut self,
        slots: &Tensor,
        k: &Tensor,
        v: &Tensor,
        rest: WriteArgs<'_>,
    ) -> Result<()> {
        let (num_tokens, page) = (slots.elem_count(), self.pages[0].dims());
        let slots = self.backend.input("slots", slots, &[num_tokens])?;
        let k = self.backend.input("k", k, &[num_tokens, page[2], page[3]])?;
        let v = self.backend.input("v", v, &[num_tokens, page[2], page[3]])?;
        let args = WriteArgs {
            num_tokens,
            slots: slots.buffer(),
            k: k.buffer(),
            v: v.buffer(),
            status: self.backend.status()?,
            ..rest
        };
        self.handle.write(args, self.backend.stream)
    }
}
