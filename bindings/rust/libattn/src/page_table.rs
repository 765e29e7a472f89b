//! Page tables.

use crate::ffi::{int, struct_size};
use crate::{Backend, Buffer, Result, sys};

/// Maps each request's pages to page ids: dense, or CSR when `offsets` is given.
#[derive(Clone, Copy, Debug, Default)]
pub struct PageTable<'a> {
    /// The page ids.
    pub pages: Buffer<'a>,
    /// Dense: entries in a row. 0: `row_stride`.
    pub columns: usize,
    /// Dense: entries between rows. 0: `columns`.
    pub row_stride: usize,
    /// Dense, optional `[num_requests]`: each request's row.
    pub rows: Buffer<'a>,
    /// CSR, `[num_requests + 1]`: request r has entries `offsets[r]` to `offsets[r + 1]`.
    pub offsets: Buffer<'a>,
}

impl PageTable<'_> {
    pub(crate) fn lower(&self, backend: &Backend) -> Result<sys::attn_page_table> {
        let pages = backend.array("pages", self.pages.0, None)?;
        let rows = backend.array("rows", self.rows.0, None)?;
        let offsets = backend.array("offsets", self.offsets.0, None)?;
        Ok(sys::attn_page_table {
            struct_size: struct_size::<sys::attn_page_table>(),
            // A batch with no keys may bring an empty table, whose slice is not null.
            pages: if pages.bytes == 0 { std::ptr::null() } else { pages.ptr },
            pages_bytes: pages.bytes,
            pages_dtype: pages.raw_dtype(),
            columns: int("columns", self.columns)?,
            row_stride: int("row_stride", self.row_stride)?,
            rows: rows.ptr,
            rows_bytes: rows.bytes,
            rows_dtype: rows.raw_dtype(),
            offsets: offsets.ptr,
            offsets_bytes: offsets.bytes,
            offsets_dtype: offsets.raw_dtype(),
        })
    }
}
