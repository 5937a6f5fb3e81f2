# A Franka arm under CRISP's Cartesian controller, with the Franka Hand and one camera.
# Not run on hardware. Check each topic with `chronos doctor`; docs/robot-file.md explains every key.
version: 1

streams:
  camera:
    type: image
    topic: camera/camera/color/image_raw
    crop: [80, 0, 480, 480]  # the centre of a 640 x 480 image
    size: [96, 96]
  pose:
    type: pose
    topic: current_pose  # from CRISP's pose broadcaster
  gripper:
    type: joints
    topic: franka_gripper/joint_states
    names: [fr3_finger_joint1]
    scale: 2  # converts one finger's position to the width
    max_age_s: 0.4  # published at 15 Hz
  wrench:
    type: wrench
    topic: franka_robot_state_broadcaster/external_wrench_in_stiffness_frame
    acts: by_robot  # Franka reports the force that it applies
    observe: false  # for the force limit only

arms:
  arm:
    action: pose
    state: pose
    force: [wrench]
    controller:
      preset: crisp
      frame: base  # CRISP ignores it, but it must be the frame of `pose`
    gripper:
      state: gripper
      action: franka_gripper/gripper_action  # only opened and closed; needs franka_msgs
      command_scale: 0.5  # its goals are half the width
      width_m: [0, 0.08]
      actuation_lag_s: 0.1
    limits:
      workspace_m: {x: [0.3, 0.6], y: [-0.2, 0.2], z: [0.15, 0.5]}  # measure your own
      speed_m_per_s: 0.1  # for the first runs
      force_n: 20
