//! candle's element types and errors as ours, and ours as candle's.

use candle_core::DType as Theirs;

use crate::{DType, Error, ErrorKind, Result};

/// Indices of type `U32` are read as signed.
impl TryFrom<Theirs> for DType {
    type Error = Error;

    fn try_from(dtype: Theirs) -> Result<Self> {
        Ok(match dtype {
            Theirs::BF16 => Self::Bf16,
            Theirs::F16 => Self::F16,
            Theirs::F32 => Self::F32,
            Theirs::F8E4M3 => Self::E4m3,
            Theirs::I32 | Theirs::U32 => Self::I32,
            Theirs::I64 => Self::I64,
            _ => return Err(Error::invalid(format!("libattn takes no tensors of {dtype:?}"))),
        })
    }
}

impl TryFrom<DType> for Theirs {
    type Error = Error;

    fn try_from(dtype: DType) -> Result<Self> {
        Ok(match dtype {
            DType::Bf16 => Self::BF16,
            DType::F16 => Self::F16,
            DType::F32 => Self::F32,
            DType::E4m3 => Self::F8E4M3,
            DType::I32 => Self::I32,
            DType::I64 => Self::I64,
            DType::E4m3Fnuz => return Err(Error::invalid("candle has no E4m3Fnuz".into())),
        })
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

/// Shapes are checked before candle is asked for anything, so what fails there is its device.
pub(super) fn device_error(error: candle_core::Error) -> Error {
    Error::new(ErrorKind::Device, format!("candle: {error}"))
}
