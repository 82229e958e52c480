/* A block runs on until it must wait, or yields. It yields before it flushes its accesses, and
 * before it polls a header, which a peer could overwrite.
 *
 * That hides no flaw. An access stays in flight until the next flush, so making it sooner only
 * gives it more to collide with. EVERY_STEP does without this argument, at many times the states.
 */

#ifdef EVERY_STEP
#define between_yields
#define yield() skip
#else
/* A rendezvous ends an atomic sequence's hold on the processor. */
chan scheduler = [0] of { bit };
#define between_yields atomic
#define yield() scheduler ! true
#endif
