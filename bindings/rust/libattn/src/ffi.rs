//! Conversions of scalars, strings and enums to and from C.

use std::ffi::{CStr, CString, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use crate::{Error, Result};

/// Declares an enum whose values are constants of the header.
macro_rules! c_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $value:path,)+ }) => {
        #[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
        $(#[$meta])*
        #[non_exhaustive]
        #[repr(i32)]
        pub enum $name {
            $($(#[$doc])* $variant = $value,)+
        }

        impl TryFrom<i32> for $name {
            type Error = crate::Error;

            fn try_from(value: i32) -> crate::Result<Self> {
                match value {
                    $($value => Ok(Self::$variant),)+
                    _ => Err(crate::Error::invalid(format!(
                        "this version of the crate knows no {} {value}",
                        stringify!($name)
                    ))),
                }
            }
        }
    };
}
pub(crate) use c_enum;

pub(crate) const fn struct_size<T>() -> u32 {
    size_of::<T>() as u32
}

/// Narrows the field `name` to its C type.
pub(crate) fn int<T: TryFrom<usize>>(name: &str, value: usize) -> Result<T> {
    T::try_from(value).map_err(|_| {
        let bits = 8 * size_of::<T>() - 1;
        Error::invalid(format!("{name} is {value}, but must be below 2^{bits}"))
    })
}

/// An optional string, kept alive for a call.
pub(crate) struct Name(Option<CString>);

impl Name {
    pub(crate) fn new(name: &str, value: Option<impl Into<Vec<u8>>>) -> Result<Self> {
        let text = value.map(CString::new).transpose();
        text.map(Self).map_err(|_| Error::invalid(format!("{name} holds a NUL byte")))
    }

    pub(crate) fn path(name: &str, value: Option<&Path>) -> Result<Self> {
        Self::new(name, value.map(|path| path.as_os_str().as_bytes()))
    }

    pub(crate) fn as_ptr(&self) -> *const c_char {
        self.0.as_ref().map_or(ptr::null(), |text| text.as_ptr())
    }
}

/// Reads a character array that the library filled.
pub(crate) fn text(chars: &[c_char]) -> String {
    let bytes = chars.iter().map(|&c| c as u8).take_while(|&c| c != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}

/// # Safety
///
/// `text` must be null, or a string that is never freed.
pub(crate) unsafe fn static_name(text: *const c_char) -> Option<&'static str> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?.to_str().ok()
}

pub(crate) fn nullable<T>(value: Option<&T>) -> *const T {
    value.map_or(ptr::null(), ptr::from_ref)
}
