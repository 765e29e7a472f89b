//! Attention on [candle](candle_core)'s tensors, on their device and its stream.
//!
//! [`Backend`], [`Cache`], [`Plan`] and [`Step`] are safe, and cover paged and ragged attention. For
//! any other field of the API, [`raw`] turns tensors into this crate's buffers.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use libattn::PlanDesc;
//! use libattn::candle::Backend;
//!
//! let device = Device::Cpu;
//! let backend = Backend::new(&device)?;
//! let mut cache = backend.cache([4, 16, 2, 64], DType::F32)?;
//! let mut plan = backend.plan(&PlanDesc {
//!     q_heads: 8,
//!     kv_heads: 2,
//!     dim_qk: 64,
//!     q_dtype: DType::F32.try_into()?,
//!     page_size: 16,
//!     causal: true,
//!     max_requests: 4,
//!     max_tokens: 64,
//!     max_kv_len: 64,
//!     ..Default::default()
//! })?;
//!
//! // One request prefills three tokens into page 1.
//! let indices = |values: &[u32]| Tensor::new(values, &device);
//! let q = Tensor::randn(0f32, 1.0, (3, 8, 64), &device)?;
//! let kv = Tensor::randn(0f32, 1.0, (2, 3, 2, 64), &device)?;
//! let mut step = plan.schedule(&indices(&[0, 3])?, &indices(&[3])?)?;
//! cache.write(&indices(&[16, 17, 18])?, &kv.get(0)?, &kv.get(1)?)?;
//! let out = step.run(&q, &cache, &Tensor::new(&[[1u32]], &device)?)?;
//! backend.check()?;
//! assert_eq!(out.dims(), [3, 8, 64]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod backend;
mod cache;
mod convert;
mod plan;
pub mod raw;

pub use backend::Backend;
pub use cache::{Cache, Rope};
pub use plan::{Plan, Step};
