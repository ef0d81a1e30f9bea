//! The front ends. Only this module knows protobuf and HTTP.

pub mod admin;
pub mod grpc;
pub mod http;
mod reply;
pub mod wire;
