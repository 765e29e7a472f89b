package attn

import "libattn.invalid/attn/internal/sys"

// PageTable maps each request's pages to page ids. It is dense, or CSR when Offsets is given.
type PageTable struct {
	// The page ids.
	Pages Buffer
	// Dense: entries in a row. 0: RowStride.
	Columns int64
	// Dense: entries between rows. 0: Columns.
	RowStride int64
	// Dense, optional [NumRequests]: each request's row.
	Rows Buffer
	// CSR, [NumRequests + 1]: request r has entries Offsets[r] to Offsets[r + 1].
	Offsets Buffer
}

func (t *PageTable) lower(c *call) sys.Attn_page_table {
	s := alloc(c, sys.NewAttn_page_table, sys.DeleteAttn_page_table)
	// A batch with no keys may bring an empty table, whose slice need not be nil.
	if t.Pages.bytes != 0 {
		c.array("pages", t.Pages, anyType, s.SetPages, s.SetPages_bytes)
	}
	s.SetPages_dtype(int(t.Pages.dtype))
	s.SetColumns(t.Columns)
	s.SetRow_stride(t.RowStride)
	c.array("rows", t.Rows, anyType, s.SetRows, s.SetRows_bytes)
	s.SetRows_dtype(int(t.Rows.dtype))
	c.array("offsets", t.Offsets, anyType, s.SetOffsets, s.SetOffsets_bytes)
	s.SetOffsets_dtype(int(t.Offsets.dtype))
	return s
}
