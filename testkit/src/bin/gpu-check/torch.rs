//! The same shapes in PyTorch, where it is installed.

use std::process::Command;

use testkit::random::Shape;

use crate::speed::Sizes;

/// The lines for the report.
pub fn measure(shape: &Shape, sizes: &Sizes) -> String {
    let Shape { width, hidden, vocabulary, heads, .. } = *shape;
    let layers = shape.layers.len();
    let numbers = [layers, width, hidden, vocabulary, heads.query, heads.kv, heads.size, sizes.chunk, sizes.deep];
    let python = if cfg!(windows) { "python" } else { "python3" };
    let ran =
        Command::new(python).args(["-c", include_str!("torch_peer.py")]).args(numbers.map(|n| n.to_string())).output();
    match ran {
        Ok(output) if output.status.success() => String::from_utf8_lossy(&output.stdout).trim_end().into(),
        Ok(output) => format!("  SKIPPED: {}", String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or("")),
        Err(cause) => format!("  SKIPPED: cannot run {python}: {cause}"),
    }
}
