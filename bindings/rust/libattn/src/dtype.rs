//! Element types.

use crate::ffi::c_enum;
use crate::sys;

c_enum! {
    /// The type of a buffer's elements.
    #[derive(Default)]
    DType {
        /// bfloat16.
        #[default]
        Bf16 = sys::ATTN_DTYPE_BF16,
        /// IEEE half precision.
        F16 = sys::ATTN_DTYPE_F16,
        /// IEEE single precision.
        F32 = sys::ATTN_DTYPE_F32,
        /// OCP FP8, whose largest value is 448.
        E4m3 = sys::ATTN_DTYPE_E4M3,
        /// AMD gfx942 FP8, whose largest value is 240.
        E4m3Fnuz = sys::ATTN_DTYPE_E4M3FNUZ,
        /// 32-bit indices, and the words of a tree mask.
        I32 = sys::ATTN_DTYPE_I32,
        /// 64-bit indices.
        I64 = sys::ATTN_DTYPE_I64,
    }
}

impl DType {
    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::E4m3 | Self::E4m3Fnuz => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }
}

pub(crate) fn or_default(dtype: Option<DType>) -> sys::attn_dtype {
    dtype.map_or(sys::ATTN_DTYPE_DEFAULT, |dtype| dtype as i32)
}

/// A type whose slices can be buffers.
///
/// # Safety
///
/// It must have the size and alignment of `DTYPE`, with no padding and no interior mutability, and
/// every bit pattern must be a valid value.
pub unsafe trait Element: Copy {
    /// How libattn reads it.
    const DTYPE: DType;
}

/// The bits of a [`DType::E4m3`] value.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[repr(transparent)]
pub struct E4m3(pub u8);

/// The bits of a [`DType::E4m3Fnuz`] value.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[repr(transparent)]
pub struct E4m3Fnuz(pub u8);

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        // SAFETY: a plain number of that size.
        unsafe impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(f32 => F32, i32 => I32, u32 => I32, i64 => I64, E4m3 => E4m3, E4m3Fnuz => E4m3Fnuz);
#[cfg(feature = "half")]
elements!(half::bf16 => Bf16, half::f16 => F16);
