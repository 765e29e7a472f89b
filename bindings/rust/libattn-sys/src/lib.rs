//! Raw bindings to `attn/attn.h`, which documents them. The `libattn` crate is the safe interface.
//!
//! `Default` gives a struct of zeros, whose `struct_size` must then be set.

#![no_std]
#![allow(non_camel_case_types)]

include!("bindings.rs");
