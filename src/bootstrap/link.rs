//! A socket to an authenticated peer, which carries lines of JSON.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use socket2::Socket;

/// Well within a socket's buffer, so that sending never waits for the receiver.
pub(super) const MAX_MESSAGE_BYTES: usize = 32 << 10;
/// How often a wait looks at its deadline and its abort flag.
const POLL: Duration = Duration::from_millis(20);

pub(super) struct Link {
    pub socket: Socket,
    unread: Vec<u8>,
}

impl Link {
    pub fn new(socket: Socket) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(POLL))?;
        socket.set_write_timeout(Some(POLL))?;
        Ok(Self { socket, unread: Vec::new() })
    }

    /// `None` if no whole line came within `POLL`.
    pub fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.unread.drain(..=end).collect()));
            }
            if self.unread.len() > MAX_MESSAGE_BYTES {
                return Err(ErrorKind::InvalidData.into());
            }
            let mut chunk = [0; 4096];
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(read) => self.unread.extend(&chunk[..read]),
                Err(cause)
                    if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    return Ok(None);
                }
                Err(cause) => return Err(cause),
            }
        }
    }
}
